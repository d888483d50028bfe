// The fused ops of a decode step. Only our own layers call them, so they take just the layouts that those
// give.
#include "binding/text.h"
#include "decoder/params.h"
#include "ops/attention_descales.h"
#include "ops/experts.h"
#include "ops/in_place.h"

namespace lanewise::binding {
namespace {

Norm norm_of(Call& call, const char* name, const Tensor& tensor, double epsilon, double offset,
             const Argument& x) {
  const Argument weight = call.argument(name, tensor);
  call.check_same_dtype(weight, x);
  call.check_shape(weight, {x.size(-1)}, "[width]");
  call.bounded(x, x.size(-1), "channels", kMaxNormalizedWidth);
  return {contiguous(call, weight, weight_alignment(call, weight)), call.finite("epsilon", epsilon),
          call.finite("weight_offset", offset)};
}

int step_rows(const Call& call, const Argument& x) {
  call.check(x.dims() > 0 && !x.empty(), x, " must not be empty");
  return call.bounded(x, row_count(x), "rows", kMaxStepRows);
}

Weights k_major(Call& call, const WeightArgument& weight) {
  call.check(!weight.empty(), weight.argument(), " must not be empty");
  const Weights weights = weight.for_kernel(call);
  call.check(!weights.is_transposed, weight.argument(), " must not be transposed");
  return weights;
}

Weights matrix_of(Call& call, WeightOperands operands, const Argument& x) {
  const WeightArgument weight(call, kWeightNames, operands, WeightArgument::kSingle, x);
  check_features(call, x, weight.k, weight.argument());
  return k_major(call, weight);
}

void check_gate_and_up(const Call& call, const Weights& gate, const Weights& up, bool have_one_format) {
  call.check(up.n == gate.n && have_one_format, "gate and up must have one shape and format");
  call.check(up.row_stride == gate.row_stride && up.scale_row_stride == gate.scale_row_stride,
             "gate and up must have the same strides");
}

// A weight that an op may go without.
std::string optional_weight_schema(const std::string& name) {
  return "Tensor? " + name + "=None, Tensor? " + name + "_scales=None, int " + name + "_format=0";
}

// One call of step_projection.
class Projections {
 public:
  Projections(const char* op, const Tensor& x) : call(op, "x", x), x(call.argument("x", x)) {
    params.dtype = call.activation_dtype(this->x);
    params.rows = step_rows(call, this->x);
    params.x = contiguous(call, this->x, kVectorBytes);
  }

  StepProduct& add(WeightOperands weight, const OptionalTensor& bias) {
    StepProduct& product = params.products[params.count++];
    product.weights = matrix_of(call, weight, x);
    product.bias = floats(call, "bias", bias, {product.weights.n}, "[N]");
    return product;
  }

  Tensor output_of(StepProduct& product) {
    Tensor out = call.empty(x.shape_with(1, {product.weights.n}), x.dtype);
    product.out = output_data(out);
    return out;
  }

  void launch() {
    call.launch([&](const auto& context) { return step_projection(params, context); });
  }

  Call call;
  const Argument x;
  StepProjectionParams params{};
};

std::tuple<Tensor, Tensor, Tensor> project_qkv(Tensor x, Tensor norm, double epsilon, double offset,
                                               Tensor q_weight, OptionalTensor q_scales, int64_t q_format,
                                               OptionalTensor q_bias, Tensor k_weight,
                                               OptionalTensor k_scales, int64_t k_format,
                                               OptionalTensor k_bias, Tensor v_weight,
                                               OptionalTensor v_scales, int64_t v_format,
                                               OptionalTensor v_bias) {
  Projections op("project_qkv", x);
  op.params.norm = norm_of(op.call, "norm", norm, epsilon, offset, op.x);
  const Tensor q = op.output_of(op.add({q_weight, q_scales, q_format}, q_bias));
  const Tensor k = op.output_of(op.add({k_weight, k_scales, k_format}, k_bias));
  const Tensor v = op.output_of(op.add({v_weight, v_scales, v_format}, v_bias));
  op.launch();
  return {q, k, v};
}

// A delta net's input projections: four, or two that each hold several. The output of an absent one is empty.
std::tuple<Tensor, Tensor, Tensor, Tensor> project_qkvz(Tensor x, Tensor norm, double epsilon, double offset,
                                                        Tensor first, OptionalTensor first_scales,
                                                        int64_t first_format, Tensor second,
                                                        OptionalTensor second_scales, int64_t second_format,
                                                        OptionalTensor third, OptionalTensor third_scales,
                                                        int64_t third_format, OptionalTensor fourth,
                                                        OptionalTensor fourth_scales, int64_t fourth_format) {
  Projections op("project_qkvz", x);
  op.params.norm = norm_of(op.call, "norm", norm, epsilon, offset, op.x);
  const auto output = [&](const OptionalTensor& data, const OptionalTensor& scales, int64_t format) {
    return data ? op.output_of(op.add({*data, scales, format}, std::nullopt))
                : op.call.empty(op.x.shape_with(1, {0}), op.x.dtype);
  };
  const Tensor outputs[] = {
      output(first, first_scales, first_format), output(second, second_scales, second_format),
      output(third, third_scales, third_format), output(fourth, fourth_scales, fourth_format)};
  op.launch();
  return {outputs[0], outputs[1], outputs[2], outputs[3]};
}

Tensor project_gated(Tensor x, Tensor norm, double epsilon, double offset, Tensor gate_weight,
                     OptionalTensor gate_scales, int64_t gate_format, Tensor up_weight,
                     OptionalTensor up_scales, int64_t up_format, StringHandle activation_handle) {
  const std::string activation = take_text(activation_handle);
  Projections op("project_gated", x);
  op.params.activation = activation_named(op.call, activation);
  op.call.check(activation != "gpt_oss", "activation is \"gpt_oss\", which only experts take");
  op.params.norm = norm_of(op.call, "norm", norm, epsilon, offset, op.x);
  const Tensor out = op.output_of(op.add({gate_weight, gate_scales, gate_format}, std::nullopt));
  const Weights &gate = op.params.products[0].weights,
                &up = op.add({up_weight, up_scales, up_format}, std::nullopt).weights;
  check_gate_and_up(op.call, gate, up, gate_format == up_format);
  op.params.gated = true;
  op.launch();
  return out;
}

Tensor project_residual(Tensor x, Tensor weight, OptionalTensor scales, int64_t format, OptionalTensor bias,
                        Tensor residual_tensor, double scale, OptionalTensor gate_tensor) {
  Projections op("project_residual", x);
  const Tensor out = op.output_of(op.add({weight, scales, format}, bias));
  const Argument residual = op.call.argument("residual", residual_tensor);
  op.call.check_same_dtype(residual, op.x);
  op.call.check_shape(residual, out.sizes(), "[..., N]");
  op.params.residual = {contiguous(op.call, residual, kVectorBytes), op.call.finite("scale", scale)};
  if (gate_tensor) {
    const Argument gate = op.call.argument("gate", *gate_tensor);
    op.call.check_same_dtype(gate, op.x);
    op.call.check_shape(gate, op.x.shape_with(1, {kAnySize, kAnySize}), "[..., heads, head_size]");
    op.call.check(gate.size(-1) % 8 == 0 && gate.size(-2) * gate.size(-1) == op.x.size(-1), gate,
                  " must divide ", op.x, " into heads of a size that 8 divides");
    const Rows heads = vector_rows(op.call, gate);
    op.params.gate = {heads.data, static_cast<int>(gate.size(-1)), heads.stride};
  }
  op.launch();
  return out;
}

SharedExpert shared_expert(Call& call, const Argument& x, const Tensor& router_tensor, WeightOperands gate,
                           WeightOperands up, WeightOperands down) {
  const Argument router = call.argument("shared_router", router_tensor);
  call.check_same_dtype(router, x);
  call.check_shape(router, {1, x.size(-1)}, "[1, hidden]");
  SharedExpert shared{contiguous(call, router, weight_alignment(call, router)),
                      matrix_of(call, gate, x),
                      matrix_of(call, up, x),
                      {}};
  check_gate_and_up(call, shared.gate, shared.up, gate.format == up.format);
  const WeightArgument weight(call, kWeightNames, down, WeightArgument::kSingle, x);
  call.check(weight.k == shared.gate.n && weight.n == x.size(-1), weight.argument(),
             " must take the shared expert's ", shared.gate.n, " channels back to those of ", x);
  shared.down = k_major(call, weight);
  return shared;
}

// With no scale, x is not added to the result.
Tensor route_and_run(Tensor x_tensor, Tensor norm, double epsilon, double offset, Tensor router,
                     OptionalTensor router_bias, int64_t top_k, bool renormalize, Tensor counter,
                     Tensor gate_up, OptionalTensor gate_up_scales, int64_t gate_up_format, Tensor down,
                     OptionalTensor down_scales, int64_t down_format, OptionalTensor gate_up_bias,
                     OptionalTensor down_bias, StringHandle activation_handle, std::optional<double> limit,
                     double alpha, bool interleaved, std::optional<double> scale,
                     OptionalTensor shared_router, OptionalTensor shared_gate,
                     OptionalTensor shared_gate_scales, int64_t shared_gate_format, OptionalTensor shared_up,
                     OptionalTensor shared_up_scales, int64_t shared_up_format, OptionalTensor shared_down,
                     OptionalTensor shared_down_scales, int64_t shared_down_format,
                     OptionalTensor router_norm, double router_scale, OptionalTensor expert_scales) {
  const std::string activation = take_text(activation_handle);
  Call call("routed_experts", "x", x_tensor);
  const Argument x = call.argument("x", x_tensor);
  const int64_t tokens = step_rows(call, x);
  RoutedExpertsParams params{};
  params.norm = norm_of(call, "norm", norm, epsilon, offset, x);
  params.residual = {contiguous(call, x, kVectorBytes), call.finite("scale", scale.value_or(1))};
  params.adds_residual = scale.has_value();
  params.router_norm = router_norm ? norm_of(call, "router_norm", *router_norm, epsilon, offset, x).weight
                                   : params.norm.weight;
  params.router_scale = call.finite("router_scale", router_scale);
  params.router = matrix_of(call, {router, std::nullopt, kDenseCode}, x);
  const int count =
      call.bounded(call.argument("router", router), params.router.n, "experts", kMaxRoutedExperts);
  const int most = lesser(count, kMaxRoutedTopK);
  call.check(top_k >= 1 && top_k <= most, "top_k is ", top_k, ", but must be from 1 to ", most);
  params.router_bias = floats(call, "router_bias", router_bias, {count}, "[E]");
  params.renormalize = renormalize;
  params.expert_scales = floats(call, "expert_scales", expert_scales, {count}, "[E]");
  if (shared_router || shared_gate || shared_up || shared_down) {
    call.check(shared_router && shared_gate && shared_up && shared_down,
               "a shared expert needs its router, gate, up and down");
    call.check(scale && !router_norm && router_scale == 1,
               "a shared expert needs a scale, and takes no router_norm or router_scale");
    params.shared =
        shared_expert(call, x, *shared_router, {*shared_gate, shared_gate_scales, shared_gate_format},
                      {*shared_up, shared_up_scales, shared_up_format},
                      {*shared_down, shared_down_scales, shared_down_format});
  }
  params.counter = output_data<int32_t>(in_place(call, "counter", counter, torch_int32(), {1}, "[1]").tensor);

  const Tensor normalized = call.empty({tokens, x.size(-1)}, x.dtype),
               ids = call.empty({tokens, top_k}, torch_int32());
  const Tensor weights = call.empty({tokens, top_k}, torch_dtype(DType::kF32)),
               out = call.empty(x.sizes, x.dtype);
  const std::optional<ExpertsParams> layer = experts_params(call, Argument("x", normalized),
                                                            {ids,
                                                             weights,
                                                             {gate_up, gate_up_scales, gate_up_format},
                                                             {down, down_scales, down_format},
                                                             gate_up_bias,
                                                             down_bias,
                                                             activation,
                                                             limit,
                                                             alpha,
                                                             interleaved});
  call.check(layer && layer->down.experts == count, "the router's ", count,
             " experts must be those of gate_up and down");
  params.experts = *layer;
  params.experts.out = output_data(out);
  params.normalized = output_data(normalized);
  params.ids = output_data<int32_t>(ids);
  params.weights = output_data<float>(weights);
  call.launch([&](const auto& context) { return routed_experts(params, context); });
  return out;
}

Tensor normalize_and_add(Tensor residual_tensor, Tensor x_tensor, Tensor weight, double epsilon,
                         OptionalTensor scale, OptionalTensor y, OptionalTensor x_weight,
                         OptionalTensor y_weight) {
  Call call("post_norm", "residual", residual_tensor);
  const Argument x = call.argument("x", x_tensor);
  PostNormParams params{};
  params.dtype = call.activation_dtype(x);
  params.rows = step_rows(call, x);
  params.width = call.bounded(x, x.size(-1), "channels", kMaxPostNormWidth);
  call.check(params.width % 8 == 0, x, " must have a width that is a multiple of 8");
  const auto like_x = [&](const char* name, const Tensor& tensor) {
    const Argument rows = call.argument(name, tensor);
    call.check_same_dtype(rows, x);
    call.check_shape(rows, x.sizes, "x.shape");
    return contiguous(call, rows, kVectorBytes);
  };
  const Norm norm = norm_of(call, "weight", weight, epsilon, 0, x);
  params.x = like_x("x", x_tensor);
  params.residual = like_x("residual", residual_tensor);
  params.weight = norm.weight;
  params.epsilon = norm.epsilon;
  params.scale = floats(call, "scale", scale, {1}, "[1]");
  call.check(!y == !x_weight && !y == !y_weight, "y goes with x_weight and y_weight");
  if (y) {
    params.y = like_x("y", *y);
    params.x_weight = norm_of(call, "x_weight", *x_weight, epsilon, 0, x).weight;
    params.y_weight = norm_of(call, "y_weight", *y_weight, epsilon, 0, x).weight;
  }
  const Tensor out = call.empty(x.sizes, x.dtype);
  params.out = output_data(out);
  call.launch([&](const auto& context) { return post_norm(params, context); });
  return out;
}

// [batch or 1, tokens, rotated or half of it]
HeadRows angles_of(Call& call, const Argument& angles, const Argument& q, int rotated) {
  call.check_same_dtype(angles, q);
  call.check(angles.dims() == 3 && (angles.size(0) == q.size(0) || angles.size(0) == 1) &&
                 angles.size(1) == q.size(1) && (angles.size(2) == rotated || angles.size(2) == rotated / 2),
             angles, " must have shape [batch or 1, tokens, ", rotated, " or half of it] for ", q);
  const Argument rows = aligned_rows(call, angles, 2, kVectorBytes);
  return {const_cast<void*>(rows.data()), stride_of(rows, 0, 0), stride_of(rows, 1, 0), 0};
}

// `place` must describe `cache`, or the cache that has taken its place by the time that a graph is replayed.
Tensor attend(Tensor q_tensor, Tensor k_tensor, Tensor v_tensor, Tensor cache, Tensor place, Tensor lengths,
              int64_t most_keys, std::optional<double> scale, double softcap, OptionalTensor sinks,
              int64_t window_left, OptionalTensor q_norm, OptionalTensor k_norm, double epsilon,
              double offset, OptionalTensor cos, OptionalTensor sin, std::optional<int64_t> rotated,
              bool normalize_values, OptionalTensor k_descale, OptionalTensor v_descale) {
  Call call("step_attention", "q", q_tensor);
  const Qkv qkv{call.argument("q", q_tensor), call.argument("k", k_tensor), call.argument("v", v_tensor)};
  const auto& [q, k, v] = qkv;
  check_batched(call, q);
  call.check_shape(k, {q.size(0), q.size(1), kAnySize, q.size(3)}, "[batch, tokens, kv_heads, head_size]");
  call.check(!q.empty(), q, " must not be empty");
  StepAttentionParams step{};
  call.head_size(qkv.q, kMaxForwardHeadSize);
  call.activation_dtype(q);
  step.attention = describe_softmax(call, qkv, {sinks, scale, true, window_left, 0, softcap});
  AttentionParams& params = step.attention;
  params.keys = static_cast<int>(clamped<int64_t>(most_keys, 1, kMaxAttentionTokens));
  params.kv_format = format_of_cache(call, call.argument("cache", cache));
  describe_descales(call, q, {k_descale, v_descale}, params);
  const Argument buffer =
      in_place(call, "cache", cache, params.kv_format == KvFormat::kE4m3 ? torch_e4m3() : q.dtype,
               {2, q.size(0), k.size(2), kAnySize, q.size(3)}, "[2, batch, kv_heads, capacity, head_size]");
  call.check(is_aligned(output_data(cache), kVectorBytes), buffer, " must be 16-byte aligned");
  step.place =
      static_cast<const CachePlace*>(in_place(call, "place", place, torch_int64(), {3}, "[3]").data());
  step.lengths = static_cast<const int64_t*>(
      in_place(call, "lengths", lengths, torch_int64(), {1 + q.size(0)}, "[1 + batch]").data());
  call.check(!q_norm == !k_norm && !cos == !sin, "q_norm goes with k_norm, and cos with sin");
  call.check(q_norm || !normalize_values, "normalize_values goes with q_norm and k_norm");
  step.normalizes_values = normalize_values;
  if (q_norm) {
    step.query_norm = norm_of(call, "q_norm", *q_norm, epsilon, offset, q);
    step.key_norm = norm_of(call, "k_norm", *k_norm, epsilon, offset, k);
  }
  if (cos) {
    const Argument cosines = call.argument("cos", *cos), sines = call.argument("sin", *sin);
    call.check_shape(sines, cosines.sizes, "cos.shape");
    const int64_t turned = rotated.value_or(q.size(3));
    call.check(turned > 0 && turned <= q.size(3) && turned % 16 == 0, "rotary would turn ", turned,
               " channels of ", q, ", but takes a multiple of 16 within a head");
    step.rotated = static_cast<int>(turned);
    step.cos = angles_of(call, cosines, q, step.rotated);
    step.sin = angles_of(call, sines, q, step.rotated);
    step.second_angles = static_cast<int>(cosines.size(2) - turned / 2);
  }
  const Tensor out = call.empty(q.sizes, q.dtype);
  params.q = input_rows(call, q);
  params.k = input_rows(call, k);
  params.v = input_rows(call, v);
  params.out = output_rows(out, q);
  call.launch([&](const auto& context) { return step_attention(step, context); });
  return out;
}

const std::string kNormalized = "(Tensor x, Tensor norm, float epsilon, float weight_offset, ";

const Registration kOps = {
    {"project_qkv" + kNormalized + weight_schema("q") + ", Tensor? q_bias, " + weight_schema("k") +
         ", Tensor? k_bias, " + weight_schema("v") + ", Tensor? v_bias) -> (Tensor, Tensor, Tensor)",
     TORCH_BOX(&project_qkv)},
    {"project_qkvz" + kNormalized + weight_schema("first") + ", " + weight_schema("second") + ", " +
         optional_weight_schema("third") + ", " + optional_weight_schema("fourth") +
         ") -> (Tensor, Tensor, Tensor, Tensor)",
     TORCH_BOX(&project_qkvz)},
    {"project_gated" + kNormalized + weight_schema("gate") + ", " + weight_schema("up") +
         ", str activation='swiglu') -> Tensor",
     TORCH_BOX(&project_gated)},
    {"project_residual(Tensor x, " + weight_schema("weight") +
         ", Tensor? bias, Tensor residual, float scale, Tensor? gate=None) -> Tensor",
     TORCH_BOX(&project_residual)},
    {"routed_experts" + kNormalized +
         "Tensor router, Tensor? router_bias, int top_k, bool renormalize, Tensor(a!) counter, " +
         experts_schema() + ", float? scale, Tensor? shared_router=None, " +
         optional_weight_schema("shared_gate") + ", " + optional_weight_schema("shared_up") + ", " +
         optional_weight_schema("shared_down") +
         ", Tensor? router_norm=None, float router_scale=1., Tensor? expert_scales=None) -> Tensor",
     TORCH_BOX(&route_and_run)},
    {"post_norm(Tensor residual, Tensor x, Tensor weight, float epsilon, Tensor? scale=None, Tensor? y=None, "
     "Tensor? x_weight=None, Tensor? y_weight=None) -> Tensor",
     TORCH_BOX(&normalize_and_add)},
    {"step_attention(Tensor q, Tensor k, Tensor v, Tensor(a!) cache, Tensor place, Tensor lengths, "
     "int most_keys, float? scale, float softcap, Tensor? sinks, int window_left, Tensor? q_norm=None, "
     "Tensor? k_norm=None, float epsilon=0., float weight_offset=0., Tensor? cos=None, Tensor? sin=None, "
     "int? rotated=None, bool normalize_values=False, Tensor? k_descale=None, Tensor? v_descale=None) -> "
     "Tensor",
     TORCH_BOX(&attend)},
};

}  // namespace
}  // namespace lanewise::binding
