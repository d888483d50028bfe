// Hyper-connections: the mixing weights of a residual's streams, and the two sums that use them.
#include "binding/layout.h"
#include "hyper_connection/params.h"

namespace lanewise::binding {
namespace {

// Fills in everything but the data pointer.
Residual describe_residual(const Call& call, const Argument& x, int max_streams) {
  Residual residual{};
  residual.dtype = call.activation_dtype(x);
  call.check(x.dims() >= 2 && x.size(-2) > 0, x,
             " must have shape [..., streams, hidden], with a stream or more");
  call.check(x.size(-1) > 0 && x.size(-1) % 8 == 0, x,
             " must have a hidden size that is a positive multiple of 8");
  residual.streams = call.bounded(x, x.size(-2), "streams", max_streams);
  call.bounded(x, x.size(-2) * x.size(-1), "values for a token", kMaxResidualCount);
  residual.hidden = static_cast<int>(x.size(-1));
  residual.tokens = call.bounded(x, row_count(x) / residual.streams, "tokens", kMaxResidualCount);
  return residual;
}

const float* weights_of(Call& call, const char* name, const Tensor& tensor, Sizes shape,
                        const char* meaning) {
  const Argument weights = call.argument(name, tensor);
  call.check_shape(weights, shape, meaning);
  return f32_values(call, weights);
}

float epsilon(const Call& call, const char* name, double value) {
  call.check(!(value < 0), name, " is ", value, ", but must be at least 0");
  return call.finite(name, value);
}

// The model's final mix has an fn of only `streams` rows. It yields pre alone, and post and comb are empty.
std::tuple<Tensor, Tensor, Tensor> mix(Tensor x_tensor, Tensor fn_tensor, Tensor base, Tensor scale,
                                       int64_t iterations, double eps, double norm_eps) {
  Call call("hyper_connection_mix", "x", x_tensor);
  const Argument x = call.argument("x", x_tensor), fn = call.argument("fn", fn_tensor);
  MixParams params{};
  params.x = describe_residual(call, x, kMaxMixedStreams);
  const int n = params.x.streams, token_size = params.x.token_size();
  const bool is_head = fn.dims() == 2 && fn.size(0) == n;
  params.outputs = is_head ? n : n * (n + 2);
  call.check_shape(fn, {params.outputs, token_size},
                   is_head ? "[streams, streams * hidden]" : "[streams * (streams + 2), streams * hidden]");
  constexpr int kMaxIterations = 1000;
  call.check(iterations >= 1 && iterations <= kMaxIterations, "iterations is ", iterations,
             ", but must be from 1 to ", kMaxIterations);
  params.iterations = static_cast<int>(iterations);
  params.eps = epsilon(call, "eps", eps);
  params.norm_eps = epsilon(call, "norm_eps", norm_eps);
  params.base = weights_of(call, "base", base, {params.outputs}, "[rows of fn]");
  params.scale = weights_of(call, "scale", scale, {is_head ? 1 : 3}, "[results]");
  params.fn = f32_values(call, fn, kVectorBytes);

  const TorchDType f32 = torch_dtype(DType::kF32);
  const int64_t mixed = is_head ? 0 : n;
  const Tensor pre = call.empty(x.shape_with(1, {}), f32), post = call.empty(x.shape_with(2, {mixed}), f32);
  const Tensor comb = call.empty(x.shape_with(2, {mixed, mixed}), f32);
  if (x.empty()) return {pre, post, comb};
  params.x.data = contiguous(call, x, kVectorBytes);
  params.pre = output_data<float>(pre);
  params.post = is_head ? nullptr : output_data<float>(post);
  params.comb = is_head ? nullptr : output_data<float>(comb);
  call.launch([&](const auto& context) { return hyper_connection_mix(params, context); });
  return {pre, post, comb};
}

Tensor collapse(Tensor x_tensor, Tensor pre, bool gated, double scale) {
  Call call("hyper_connection_collapse", "x", x_tensor);
  const Argument x = call.argument("x", x_tensor);
  CollapseParams params{};
  params.x = describe_residual(call, x, kMaxStreams);
  params.scale = call.finite("scale", scale);
  if (gated) {
    const Argument gates = call.argument("pre", pre);
    call.check_shape(gates, x.sizes, "[..., streams, hidden]");
    call.check_same_dtype(gates, x);
    params.gates = contiguous(call, gates, kVectorBytes);
  } else {
    params.pre = weights_of(call, "pre", pre, x.shape_with(1, {}), "[..., streams]");
  }

  const Tensor out = call.empty(x.shape_with(2, {x.size(-1)}), x.dtype);
  if (x.empty()) return out;
  params.x.data = contiguous(call, x, kVectorBytes);
  params.out = output_data(out);
  call.launch([&](const auto& context) { return hyper_connection_collapse(params, context); });
  return out;
}

Tensor expand(Tensor y_tensor, Tensor x_tensor, Tensor post, OptionalTensor comb) {
  Call call("hyper_connection_expand", "y", y_tensor);
  const Argument y = call.argument("y", y_tensor), x = call.argument("x", x_tensor);
  ExpandParams params{};
  params.x = describe_residual(call, x, kMaxStreams);
  call.check_same_dtype(y, x);
  call.check_shape(y, x.shape_with(2, {x.size(-1)}), "[..., hidden]");
  params.post = weights_of(call, "post", post, x.shape_with(1, {}), "[..., streams]");
  if (comb)
    params.comb = weights_of(call, "comb", *comb, x.shape_with(1, {x.size(-2)}), "[..., streams, streams]");

  const Tensor out = call.empty(x.sizes, x.dtype);
  if (x.empty()) return out;
  params.x.data = contiguous(call, x, kVectorBytes);
  params.y = contiguous(call, y, kVectorBytes);
  params.out = output_data(out);
  call.launch([&](const auto& context) { return hyper_connection_expand(params, context); });
  return out;
}

const Registration kOps = {
    {"hyper_connection_mix(Tensor x, Tensor fn, Tensor base, Tensor scale, int iterations, float eps, "
     "float norm_eps) -> (Tensor, Tensor, Tensor)",
     TORCH_BOX(&mix)},
    {"hyper_connection_collapse(Tensor x, Tensor pre, bool gated, float scale) -> Tensor",
     TORCH_BOX(&collapse)},
    {"hyper_connection_expand(Tensor y, Tensor x, Tensor post, Tensor? comb) -> Tensor", TORCH_BOX(&expand)},
};

}  // namespace
}  // namespace lanewise::binding
