// The router and the experts of a mixture-of-experts layer, and their gradients.
#include "binding/text.h"
#include "ops/experts.h"

namespace lanewise::binding {
namespace {

using TensorPair = std::tuple<Tensor, Tensor>;

Scoring scoring_named(const Call& call, const std::string& name) {
  if (name == "softmax") return Scoring::kSoftmax;
  if (name == "sigmoid") return Scoring::kSigmoid;
  call.check(name == "sqrt_softplus", "scoring is \"", name,
             "\", but must be \"softmax\", \"sigmoid\" or \"sqrt_softplus\"");
  return Scoring::kSqrtSoftplus;
}

// All that the router's forward and backward passes share.
RouteParams route_params(Call& call, const Argument& logits, const OptionalTensor& given_ids, int64_t top_k,
                         const std::string& scoring, bool renormalize, double scale) {
  RouteParams params{};
  params.logits.dtype = call.float_dtype(logits);
  call.check(logits.dims() == 2, logits, " must have shape [T, E]");
  params.experts = call.bounded(logits, logits.size(1), "experts", kMaxExperts);
  call.check(top_k >= 0 && top_k <= params.experts, "top_k is ", top_k, ", but must be from 0 to the ",
             params.experts, " experts of ", logits);
  params.top_k = static_cast<int>(top_k);
  params.tokens = call.bounded(logits, logits.size(0), "tokens", kMaxLinearRows / greater<int64_t>(top_k, 1));
  params.scoring = scoring_named(call, scoring);
  params.renormalize = renormalize;
  params.scale = call.finite("scale", scale);
  params.num_groups = params.top_groups = 1;
  if (given_ids) {
    const Argument ids = call.argument("ids", *given_ids);
    call.check_shape(ids, {params.tokens, top_k}, "[T, top_k]");
    params.given_ids = indices(call, ids);
  }
  if (!logits.empty()) {
    const Argument rows = aligned_rows(call, logits, 1, size_of(params.logits.dtype));
    params.logits.data = rows.data();
    params.logits_stride = stride_of(rows, 0, params.experts);
  }
  return params;
}

void set_groups(const Call& call, int64_t num_groups, int64_t top_groups, RouteParams& params) {
  const int experts = params.experts;
  call.check(num_groups == 1 || (num_groups > 1 && experts % num_groups == 0 && experts / num_groups >= 2),
             "num_groups is ", num_groups, ", but must split the ", experts,
             " experts into equal groups of at least 2");
  call.check(top_groups >= 1 && top_groups <= num_groups, "top_groups is ", top_groups,
             ", but must be from 1 to num_groups, ", num_groups);
  const int64_t eligible = experts / num_groups * top_groups;
  call.check(params.top_k <= eligible, "top_k is ", params.top_k, ", but the top_groups hold only ", eligible,
             " experts");
  params.num_groups = static_cast<int>(num_groups);
  params.top_groups = static_cast<int>(top_groups);
}

TensorPair moe_route(Tensor logits_tensor, OptionalTensor bias, OptionalTensor given_ids, int64_t top_k,
                     StringHandle scoring_handle, bool renormalize, double scale, int64_t num_groups,
                     int64_t top_groups) {
  const std::string scoring = take_text(scoring_handle);
  Call call("moe_route", "logits", logits_tensor);
  const Argument logits = call.argument("logits", logits_tensor);
  RouteParams params = route_params(call, logits, given_ids, top_k, scoring, renormalize, scale);
  call.check(
      !given_ids || (!bias && num_groups == 1),
      "ids replaces selection, so it cannot be given with bias or num_groups, which only steer selection");
  params.bias = floats(call, "bias", bias, {params.experts}, "[E]");
  set_groups(call, num_groups, top_groups, params);

  const Tensor ids = call.empty({params.tokens, top_k}, torch_int32());
  const Tensor weights = call.empty({params.tokens, top_k}, torch_dtype(DType::kF32));
  if (ids.numel() == 0) return {ids, weights};
  params.ids = output_data<int32_t>(ids);
  params.weights = output_data<float>(weights);
  call.launch([&](const auto& context) { return route(params, context); });
  return {ids, weights};
}

Tensor moe_route_backward(Tensor grad_tensor, Tensor logits_tensor, Tensor ids, int64_t top_k,
                          StringHandle scoring_handle, bool renormalize, double scale) {
  const std::string scoring = take_text(scoring_handle);
  Call call("moe_route", "logits", logits_tensor);
  const Argument logits = call.argument("logits", logits_tensor), grad = call.argument("grad", grad_tensor);
  RouteBackwardParams params{};
  params.route = route_params(call, logits, ids, top_k, scoring, renormalize, scale);
  call.check_dtype(grad, torch_dtype(DType::kF32));
  call.check_shape(grad, {logits.size(0), top_k}, "[T, top_k]");

  const Tensor grad_logits = call.empty(logits.sizes, logits.dtype);
  if (grad.empty()) return zeroed(grad_logits);
  params.grad_weights = contiguous<float>(call, grad, sizeof(float));
  params.grad_logits = output_data(grad_logits);
  call.launch([&](const auto& context) { return route_backward(params, context); });
  return grad_logits;
}

Tensor moe_experts(Tensor x_tensor, Tensor ids, Tensor weights, Tensor gate_up, OptionalTensor gate_up_scales,
                   int64_t gate_up_format, Tensor down, OptionalTensor down_scales, int64_t down_format,
                   OptionalTensor gate_up_bias, OptionalTensor down_bias, StringHandle activation_handle,
                   std::optional<double> limit, double alpha, bool interleaved) {
  const std::string activation = take_text(activation_handle);
  Call call("moe_experts", "x", x_tensor);
  const Argument x = call.argument("x", x_tensor);
  std::optional<ExpertsParams> params = experts_params(call, x,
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
  const Tensor out = call.empty(x.sizes, x.dtype);
  if (!params) return zeroed(out);
  params->out = output_data(out);
  call.launch([&](const auto& context) { return experts(*params, context); });
  return out;
}

// Gives the gradients of x and, in f32, of the routing weights. With `keeps_rows`, it also gives each slot's
// gradient of gate and up, and its hidden values, as expert_weight_gradient takes them. Otherwise those are
// empty.
std::tuple<Tensor, Tensor, Tensor, Tensor> moe_experts_backward(
    Tensor grad_tensor, Tensor x_tensor, Tensor ids, Tensor weights, Tensor gate_up,
    OptionalTensor gate_up_scales, int64_t gate_up_format, Tensor down, OptionalTensor down_scales,
    int64_t down_format, OptionalTensor gate_up_bias, OptionalTensor down_bias,
    StringHandle activation_handle, std::optional<double> limit, double alpha, bool interleaved,
    bool keeps_rows) {
  const std::string activation = take_text(activation_handle);
  Call call("moe_experts", "x", x_tensor);
  const Argument x = call.argument("x", x_tensor), grad = call.argument("grad", grad_tensor);
  const std::optional<ExpertsParams> forward = experts_params(call, x,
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
  call.check_same_dtype(grad, x);
  call.check_shape(grad, x.sizes, "[T, H]");

  const Tensor grad_x = call.empty(x.sizes, x.dtype);
  const Tensor grad_weights = call.empty(ids.sizes(), torch_dtype(DType::kF32));
  const int64_t inner = keeps_rows ? gate_up.size(1) / 2 : 0;
  const Tensor grad_gate_up = call.empty({ids.size(0), ids.size(1), 2 * inner}, x.dtype);
  const Tensor hidden = call.empty({ids.size(0), ids.size(1), inner}, x.dtype);
  if (!forward) return {zeroed(grad_x), zeroed(grad_weights), zeroed(grad_gate_up), zeroed(hidden)};
  ExpertsBackwardParams params{*forward, contiguous(call, grad, kVectorBytes), output_data(grad_x),
                               output_data<float>(grad_weights)};
  if (keeps_rows) {
    params.grad_gate_up = output_data(grad_gate_up);
    params.hidden = output_data(hidden);
  }
  call.launch([&](const auto& context) { return experts_backward(params, context); });
  return {grad_x, grad_weights, grad_gate_up, hidden};
}

// `grad` and `x` are each [T, top_k, features], or [T, 1, features] if a token's slots share a row.
Tensor expert_weight_gradient(Tensor grad_tensor, Tensor x_tensor, Tensor ids_tensor, int64_t experts) {
  Call call("expert_weight_gradient", "x", x_tensor);
  const Argument grad = call.argument("grad", grad_tensor), x = call.argument("x", x_tensor);
  const Argument ids = call.argument("ids", ids_tensor);
  WeightGradientParams params{};
  params.dtype = call.activation_dtype(x);
  call.check_same_dtype(grad, x);
  call.check_shape(ids, {kAnySize, kAnySize}, "[T, top_k]");
  for (const Argument* rows : {&grad, &x}) {
    const bool is_shared = rows->dims() == 3 && rows->size(1) == 1;
    call.check_shape(*rows, {ids.size(0), is_shared ? 1 : ids.size(1), kAnySize}, "[T, top_k, features]");
    call.bounded(*rows, rows->size(2), "features", kMaxLinearFeatures);
  }
  call.check(x.size(2) % 8 == 0, x, " must have a last dimension that is a multiple of 8");
  call.check(experts >= 0 && experts <= kMaxExperts, "experts is ", experts, ", but must be from 0 to ",
             kMaxExperts);
  params.experts = static_cast<int>(experts);
  params.slots = call.bounded(ids, ids.tensor.numel(), "rows", kMaxLinearRows);
  params.ids = indices(call, ids);

  const Tensor out = call.empty({experts, grad.size(2), x.size(2)}, x.dtype);
  if (params.slots == 0 || out.numel() == 0) return zeroed(out);
  const auto by_slot = [&](const Argument& argument) {
    const Rows rows = vector_rows(call, argument);
    return SlotRows{rows.data, rows.stride, static_cast<int>(argument.size(2)),
                    static_cast<int>(ids.size(1) / argument.size(1))};
  };
  params.grad = by_slot(grad);
  params.x = by_slot(x);
  params.out = output_data(out);
  call.launch([&](const auto& context) { return weight_gradient(params, context); });
  return out;
}

const std::string kSharedArguments = std::string("Tensor x, Tensor ids, Tensor weights, ") + experts_schema();

const Registration kOps = {
    {"moe_route(Tensor logits, Tensor? bias, Tensor? ids, int top_k, str scoring, bool renormalize, "
     "float scale, int num_groups, int top_groups) -> (Tensor, Tensor)",
     TORCH_BOX(&moe_route)},
    {"moe_route_backward(Tensor grad, Tensor logits, Tensor ids, int top_k, str scoring, bool renormalize, "
     "float scale) -> Tensor",
     TORCH_BOX(&moe_route_backward)},
    {"moe_experts(" + kSharedArguments + ") -> Tensor", TORCH_BOX(&moe_experts)},
    {"moe_experts_backward(Tensor grad, " + kSharedArguments +
         ", bool keeps_rows) -> (Tensor, Tensor, Tensor, Tensor)",
     TORCH_BOX(&moe_experts_backward)},
    {"expert_weight_gradient(Tensor grad, Tensor x, Tensor ids, int experts) -> Tensor",
     TORCH_BOX(&expert_weight_gradient)},
};

}  // namespace
}  // namespace lanewise::binding
