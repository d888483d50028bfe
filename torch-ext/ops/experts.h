// The arguments of an expert layer: each is checked, and described to the kernels in ExpertsParams.
#pragma once

#include "moe/params.h"
#include "ops/weights.h"

#pragma GCC visibility push(hidden)
namespace lanewise::binding {

inline std::string experts_schema() {
  return weight_schema("gate_up") + ", " + weight_schema("down") +
         ", Tensor? gate_up_bias, Tensor? down_bias, str activation, float? limit, float alpha, bool "
         "interleaved";
}

// The arguments of moe_experts, which its backward pass takes too.
struct ExpertsLayer {
  const Tensor &ids, &weights;
  WeightOperands gate_up, down;
  const OptionalTensor &gate_up_bias, &down_bias;
  const std::string& activation;
  std::optional<double> limit;
  double alpha;
  bool interleaved;
};

// With no limit, and for "gpt_oss" with an alpha of 1.
inline Activation activation_named(const Call& call, const std::string& name) {
  call.check(name == "swiglu" || name == "gpt_oss" || name == "gelu_tanh", "activation is \"", name,
             "\", but must be \"gelu_tanh\", \"swiglu\" or \"gpt_oss\"");
  Activation activation = name == "gelu_tanh" ? gelu_tanh() : swiglu();
  if (name == "gpt_oss") activation.up_offset = 1.0f;
  return activation;
}

inline Activation activation_of(const Call& call, const ExpertsLayer& layer) {
  constexpr double kDefaultAlpha = 1.702;
  Activation activation = activation_named(call, layer.activation);
  const bool is_gpt_oss = layer.activation == "gpt_oss";
  call.check(is_gpt_oss || layer.alpha == kDefaultAlpha || layer.alpha == 1, "alpha is ", layer.alpha,
             ", but only activation=\"gpt_oss\" takes one");
  if (is_gpt_oss) activation.alpha = call.finite("alpha", layer.alpha);
  const double limit = layer.limit.value_or(std::numeric_limits<double>::infinity());
  call.check(limit > 0, "limit is ", limit, ", but must be positive, or None");
  activation.limit = static_cast<float>(limit);
  activation.interleaved = layer.interleaved;
  return activation;
}

// Checks the layer. Gives nothing if it is empty, and so its outputs and gradients are all zero.
inline std::optional<ExpertsParams> experts_params(Call& call, const Argument& x, const ExpertsLayer& layer) {
  ExpertsParams params{};
  params.dtype = call.activation_dtype(x);
  call.check(x.dims() == 2, x, " must have shape [T, H]");
  const Argument ids = call.argument("ids", layer.ids);
  call.check_shape(ids, {x.size(0), kAnySize}, "[T, top_k]");
  call.bounded(ids, ids.tensor.numel(), "rows", kMaxLinearRows);
  params.ids = indices(call, ids);
  params.weights = floats(call, "weights", layer.weights, ids.sizes, "[T, top_k]");

  const WeightArgument gate_up(call, {"gate_up", "gate_up.blocks", "gate_up.codes", "gate_up.scales"},
                               layer.gate_up, WeightArgument::kByExpert, x);
  const WeightArgument down(call, {"down", "down.blocks", "down.codes", "down.scales"}, layer.down,
                            WeightArgument::kByExpert, x);
  check_features(call, x, gate_up.k, gate_up.argument());
  call.check(down.experts == gate_up.experts && down.n == gate_up.k && 2 * down.k == gate_up.n,
             down.argument(), " must be the [E, H, I] that matches ", gate_up.argument(), " as [E, 2I, H]");
  params.gate_up_bias =
      floats(call, "gate_up_bias", layer.gate_up_bias, {gate_up.experts, gate_up.n}, "[E, 2I]");
  params.down_bias = floats(call, "down_bias", layer.down_bias, {down.experts, down.n}, "[E, H]");
  call.check(down.k > 0 || !layer.down_bias, down.argument(), " must have an I above 0 to take down_bias");
  params.activation = activation_of(call, layer);
  if (ids.empty() || down.empty()) return std::nullopt;

  const Rows rows = vector_rows(call, x);
  params.x = rows.data;
  params.x_stride = rows.stride;
  params.tokens = static_cast<int>(ids.size(0));
  params.top_k = static_cast<int>(ids.size(1));
  params.gate_up = gate_up.for_kernel(call);
  params.down = down.for_kernel(call);
  return params;
}

}  // namespace lanewise::binding
#pragma GCC visibility pop
