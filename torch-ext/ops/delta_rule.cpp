// The gated delta rule, and the layer around it.
#include "binding/layout.h"
#include "delta_rule/params.h"
#include "ops/in_place.h"

namespace lanewise::binding {
namespace {

// All but what v decides.
DeltaShape shape_of(const Call& call, const Argument& q, const Argument& k, int most_key_size) {
  DeltaShape shape{};
  shape.dtype = call.activation_dtype(q);
  call.check(q.dims() == 4 && q.size(2) > 0, q,
             " must have shape [batch, tokens, key_heads, key_size], with at least one head");
  call.check_same_dtype(k, q);
  call.check_shape(k, q.sizes, "q.shape");
  shape.sequences = call.bounded(q, q.size(0), "sequences", kMaxDeltaTokens);
  shape.tokens = call.bounded(q, q.size(1), "tokens", kMaxDeltaTokens);
  shape.key_heads = call.bounded(q, q.size(2), "heads", kMaxDeltaHeads);
  shape.key_size = call.head_size(q, most_key_size);
  return shape;
}

Shape state_shape(const DeltaShape& shape) {
  return {shape.sequences, shape.value_heads, shape.key_size, shape.value_size};
}

const float* first_state(Call& call, const char* name, const OptionalTensor& tensor,
                         const DeltaShape& shape) {
  if (!tensor) return nullptr;
  const Argument state = call.argument(name, *tensor);
  call.check_shape(state, state_shape(shape), "[sequences, value_heads, key_size, value_size]");
  return f32_values(call, state, kVectorBytes);
}

TokenHeads token_heads(Call& call, const Argument& argument, int64_t alignment = kVectorBytes) {
  if (argument.empty()) return {};
  const Argument rows = aligned_rows(call, argument, 3, alignment);
  return {rows.data(), stride_of(rows, 0, 0), stride_of(rows, 1, 0), stride_of(rows, 2, 0)};
}

// The final state is empty unless it is asked for.
std::tuple<Tensor, Tensor> run_rule(Tensor q_tensor, Tensor k_tensor, Tensor v_tensor, Tensor g, Tensor beta,
                                    OptionalTensor initial_state, OptionalTensor cu_seqlens,
                                    std::optional<double> scale, bool output_final_state, bool normalizes) {
  Call call("gated_delta_rule", "q", q_tensor);
  const Argument q = call.argument("q", q_tensor), k = call.argument("k", k_tensor);
  const Argument v = call.argument("v", v_tensor);
  DeltaRuleParams params{};
  static_cast<DeltaShape&>(params) = shape_of(call, q, k, kMaxDeltaKeySize);
  call.check_same_dtype(v, q);
  call.check_shape(v, {q.size(0), q.size(1), kAnySize, kAnySize}, "[batch, tokens, value_heads, value_size]");
  call.check(v.size(2) % q.size(2) == 0, v, " must have a multiple of the heads of ", q);
  params.value_heads = call.bounded(v, v.size(2), "heads", kMaxDeltaHeads);
  params.group = params.value_heads / params.key_heads;
  params.value_size = call.head_size(v, kMaxDeltaValueSize);
  params.g = floats(call, "g", g, v.shape_with(1, {}), "[batch, tokens, value_heads]");
  params.beta = floats(call, "beta", beta, v.shape_with(1, {}), "[batch, tokens, value_heads]");
  params.scale = call.finite("scale", scale.value_or(1 / std::sqrt(params.key_size)));
  params.normalizes = normalizes;
  if (cu_seqlens) {
    const Argument offsets = call.argument("cu_seqlens", *cu_seqlens);
    call.check(offsets.dims() == 1 && !offsets.empty(), offsets, " must have shape [sequences + 1]");
    call.check(q.size(0) == 1, q,
               " must have a batch of 1 with cu_seqlens: pack the sequences along the tokens");
    params.sequences = call.bounded(offsets, offsets.size(0) - 1, "sequences", kMaxDeltaTokens);
    params.offsets = indices(call, offsets);
  }
  params.initial_state = first_state(call, "initial_state", initial_state, params);

  Tensor out = call.empty(v.sizes, v.dtype);
  Tensor state = call.empty(output_final_state ? state_shape(params) : Shape{0}, torch_dtype(DType::kF32));
  if (params.sequences == 0) return {zeroed(std::move(out)), std::move(state)};
  if (!v.empty() || state.numel() > 0) {
    params.q = token_heads(call, q);
    params.k = token_heads(call, k);
    params.v = token_heads(call, v);
    params.final_state = output_final_state ? output_data<float>(state) : nullptr;
    params.out = output_data(out);
    call.launch([&](const auto& context) { return gated_delta_rule(params, context); });
  }
  return {std::move(out), std::move(state)};
}

// Checks all of a layer's arguments but its states.
DeltaNetParams net_of(Call& call, const Tensor& q_tensor, const Tensor& k_tensor, const Tensor& v_tensor,
                      const Tensor& z_tensor, const Tensor& a_tensor, const Tensor& b_tensor,
                      const Tensor& conv_weight_tensor, const Tensor& a_log, const Tensor& dt_bias,
                      const Tensor& norm_weight_tensor, double epsilon) {
  const Argument q = call.argument("q", q_tensor), k = call.argument("k", k_tensor);
  const Argument v = call.argument("v", v_tensor), z = call.argument("z", z_tensor);
  const Argument a = call.argument("a", a_tensor), b = call.argument("b", b_tensor);
  const Argument conv_weight = call.argument("conv_weight", conv_weight_tensor);
  const Argument norm_weight = call.argument("norm_weight", norm_weight_tensor);
  DeltaNetParams net{};
  static_cast<DeltaShape&>(net) = shape_of(call, q, k, kMaxNetHeadSize);
  for (const Argument* other : {&v, &z, &a, &b, &conv_weight}) call.check_same_dtype(*other, q);
  call.check_shape(a, q.shape_with(1, {kAnySize}), "[batch, tokens, key_heads, group]");
  call.check_shape(b, a.sizes, "a.shape");
  call.check_shape(norm_weight, {kAnySize}, "[value_size]");
  call.check(!a.empty(), a, " must not be empty");
  net.value_heads = call.bounded(a, a.size(2) * a.size(3), "heads", kMaxDeltaHeads);
  net.group = static_cast<int>(a.size(3));
  net.value_size = call.head_size(norm_weight, kMaxNetHeadSize);
  for (const Argument* values : {&v, &z})
    call.check_shape(*values, q.shape_with(1, {net.group * net.value_size}),
                     "[batch, tokens, key_heads, group * value_size]");
  call.check_shape(conv_weight, {net.channels(), kConvWidth}, "[channels, width]");
  net.a_log = floats(call, "a_log", a_log, {net.value_heads}, "[value_heads]");
  net.dt_bias = floats(call, "dt_bias", dt_bias, {net.value_heads}, "[value_heads]");
  net.norm_weight.dtype = call.float_dtype(norm_weight);
  net.epsilon = call.finite("epsilon", epsilon);
  net.scale = 1 / std::sqrt(static_cast<float>(net.key_size));
  net.q = token_heads(call, q);
  net.k = token_heads(call, k);
  net.v = token_heads(call, v);
  net.z = token_heads(call, z);
  net.a = token_heads(call, a, size_of(net.dtype));
  net.b = token_heads(call, b, size_of(net.dtype));
  net.conv_weight = contiguous(call, conv_weight, weight_alignment(call, conv_weight));
  net.norm_weight.data = contiguous(call, norm_weight, weight_alignment(call, norm_weight));
  return net;
}

Tensor launch_net(Call& call, DeltaNetParams net) {
  Tensor out =
      call.empty({net.sequences, net.tokens, net.value_heads * net.value_size}, torch_dtype(net.dtype));
  net.out = output_data(out);
  call.launch([&](const auto& context) { return delta_net(net, context); });
  return out;
}

std::tuple<Tensor, Tensor, Tensor> run_net(Tensor q, Tensor k, Tensor v, Tensor z, Tensor a, Tensor b,
                                           Tensor conv_weight, Tensor a_log, Tensor dt_bias,
                                           Tensor norm_weight, double epsilon, OptionalTensor conv_state,
                                           OptionalTensor state) {
  Call call("delta_net", "q", q);
  DeltaNetParams net = net_of(call, q, k, v, z, a, b, conv_weight, a_log, dt_bias, norm_weight, epsilon);
  const Shape conv_shape{net.sequences, net.channels(), kConvWidth};
  if (conv_state) {
    const Argument window = call.argument("conv_state", *conv_state);
    call.check_dtype(window, torch_dtype(net.dtype));
    call.check_shape(window, conv_shape, "[batch, channels, width]");
    net.before.conv = const_cast<void*>(contiguous(call, window, kVectorBytes));
  }
  net.before.rule = const_cast<float*>(first_state(call, "state", state, net));
  Tensor next_conv_state = call.empty(conv_shape, torch_dtype(net.dtype));
  Tensor next_state = call.empty(state_shape(net), torch_dtype(DType::kF32));
  net.after = {output_data(next_conv_state), output_data<float>(next_state)};
  return {launch_net(call, net), std::move(next_conv_state), std::move(next_state)};
}

// `place` must hold the addresses of these states, or of those that have taken their place by the time that a
// graph is replayed.
Tensor run_step(Tensor q, Tensor k, Tensor v, Tensor z, Tensor a, Tensor b, Tensor conv_weight, Tensor a_log,
                Tensor dt_bias, Tensor norm_weight, double epsilon, Tensor conv_states, Tensor states,
                Tensor place, Tensor lengths) {
  Call call("delta_net_step", "q", q);
  DeltaNetParams net = net_of(call, q, k, v, z, a, b, conv_weight, a_log, dt_bias, norm_weight, epsilon);
  call.bounded(call.argument("q", q), net.tokens, "tokens", kMaxNetStepTokens);
  const auto bytes_of_one = [&](const char* name, const Tensor& pair, DType dtype, Sizes shape,
                                const char* meaning) {
    const Argument argument = in_place(call, name, pair, torch_dtype(dtype), shape, meaning);
    call.check(is_aligned(output_data(pair), kVectorBytes), argument, " must be 16-byte aligned");
    return pair.numel() / 2 * size_of(dtype);
  };
  net.conv_bytes =
      bytes_of_one("conv_states", conv_states, net.dtype, {2, net.sequences, net.channels(), kConvWidth},
                   "[2, batch, channels, width]");
  net.rule_bytes = bytes_of_one("states", states, DType::kF32,
                                {2, net.sequences, net.value_heads, net.key_size, net.value_size},
                                "[2, batch, value_heads, key_size, value_size]");
  net.place = static_cast<const int64_t*>(in_place(call, "place", place, torch_int64(), {3}, "[3]").data());
  net.length = static_cast<const int64_t*>(
      in_place(call, "lengths", lengths, torch_int64(), {1 + net.sequences}, "[1 + batch]").data());
  return launch_net(call, net);
}

const std::string kNetSchema =
    "(Tensor q, Tensor k, Tensor v, Tensor z, Tensor a, Tensor b, Tensor conv_weight, Tensor a_log, "
    "Tensor dt_bias, Tensor norm_weight, float epsilon, ";

const Registration kOps = {
    {"gated_delta_rule(Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, Tensor? initial_state, "
     "Tensor? cu_seqlens, float? scale, bool output_final_state, bool normalizes) -> (Tensor, Tensor)",
     TORCH_BOX(&run_rule)},
    {"delta_net" + kNetSchema + "Tensor? conv_state, Tensor? state) -> (Tensor, Tensor, Tensor)",
     TORCH_BOX(&run_net)},
    {"delta_net_step" + kNetSchema +
         "Tensor(a!) conv_states, Tensor(b!) states, Tensor place, Tensor lengths) -> Tensor",
     TORCH_BOX(&run_step)},
};

}  // namespace
}  // namespace lanewise::binding
