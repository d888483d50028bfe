// Products with one weight, or with each row's expert. With `backward`, they use the weight's transpose.
#include "binding/text.h"
#include "formats/q4_0/format.h"
#include "ops/slabs.h"

namespace lanewise::binding {
namespace {

// Completes `params` with the rows of x, and runs it into `out`.
Tensor multiply(Call& call, LinearParams params, const Argument& x, Tensor out) {
  const Rows rows = vector_rows(call, x);
  params.x = rows.data;
  params.x_stride = rows.stride;
  params.out = output_data(out);
  call.launch([&](const auto& context) { return linear(params, context); });
  return out;
}

Tensor matmul(const char* op, const Tensor& x_tensor, WeightOperands operands, const OptionalTensor& bias,
              bool backward) {
  Call call(op, "x", x_tensor);
  const Argument x = call.argument("x", x_tensor);
  LinearParams params{};
  params.dtype = call.activation_dtype(x);
  const WeightArgument weight(call, kWeightNames, operands, WeightArgument::kSingle, x);
  check_features(call, x, backward ? weight.n : weight.k, weight.argument());
  call.check(!(backward && bias), "the backward pass takes no bias");
  params.backward = backward;
  params.bias = floats(call, "bias", bias, {weight.n}, "[N]");
  params.rows = call.bounded(x, row_count(x), "rows", kMaxLinearRows);
  params.rows_per_input = params.rows_per_output = 1;

  const Tensor out = call.empty(x.shape_with(1, {backward ? weight.k : weight.n}), x.dtype);
  if (params.rows == 0 || weight.empty()) return bias_alone(out, bias);
  params.weights = weight.for_kernel(call);
  if (!suits_slabs(call, params)) return multiply(call, params, x, out);
  multiply_slabs(call, params, x, bias, out);
  return out;
}

// Errors bear the name of the public function, `caller`.
Tensor packed_matmul(Tensor x, Tensor codes, OptionalTensor scales, int64_t format, OptionalTensor bias,
                     bool backward, StringHandle caller_handle) {
  const std::string caller = take_text(caller_handle);
  return matmul(caller.c_str(), x, {codes, scales, format}, bias, backward);
}

Tensor dense_matmul(Tensor x, Tensor weight, OptionalTensor bias) {
  return matmul("dense_matmul", x, {weight, std::nullopt, kDenseCode}, bias, false);
}

// With `sum_slots`, the output is [T, 1, features]: the gradient of an x that a token's slots share.
Tensor expert_matmul(Tensor x_tensor, Tensor ids_tensor, Tensor data, OptionalTensor scales, int64_t format,
                     bool backward, bool sum_slots) {
  Call call("expert_matmul", "x", x_tensor);
  const Argument x = call.argument("x", x_tensor), ids = call.argument("ids", ids_tensor);
  LinearParams params{};
  params.dtype = call.activation_dtype(x);
  const WeightArgument weight(call, kWeightNames, {data, scales, format}, WeightArgument::kByExpert, x);
  call.check(x.dims() == 2 || x.dims() == 3, x, " must have shape [T, K] or [T, top_k, K]");
  check_features(call, x, backward ? weight.n : weight.k, weight.argument());
  const bool slots_share_x = x.dims() == 2 || x.size(1) == 1;
  const int64_t tokens = x.size(0);
  call.check_shape(ids, {tokens, slots_share_x ? kAnySize : x.size(1)}, "[T, top_k]");
  const int64_t slots = ids.size(1);
  params.backward = backward;
  params.rows = call.bounded(ids, tokens * slots, "rows", kMaxLinearRows);
  params.ids = indices(call, ids);

  const Tensor out = call.empty({tokens, sum_slots ? 1 : slots, backward ? weight.k : weight.n}, x.dtype);
  if (params.rows == 0 || weight.empty()) return zeroed(out);
  params.rows_per_input = slots_share_x ? static_cast<int>(slots) : 1;
  params.rows_per_output = sum_slots ? static_cast<int>(slots) : 1;
  params.weights = weight.for_kernel(call);
  return multiply(call, params, x, out);
}

Tensor w4a4_matmul(Tensor x_tensor, Tensor raw_tensor, OptionalTensor bias) {
  Call call("q4_0_matmul", "x", x_tensor);
  const Argument x = call.argument("x", x_tensor), raw = call.argument("raw", raw_tensor);
  Q4MatmulParams params{};
  params.dtype = call.activation_dtype(x);
  call.check_dtype(raw, torch_uint8());
  call.check(raw.dims() == 2, raw, " must have shape [N, K/32*18]");
  params.n = call.bounded(raw, raw.size(0), "output features", kMaxLinearFeatures);
  params.k = call.bounded(raw, blocks_per_row(call, raw, q4_0::kBlockBytes) * q4_0::kBlockSize,
                          "input features", kMaxLinearFeatures);
  check_features(call, x, params.k, raw);
  params.m = call.bounded(x, row_count(x), "rows", kMaxLinearRows);
  params.bias = floats(call, "bias", bias, {params.n}, "[N]");

  const Tensor out = call.empty(x.shape_with(1, {params.n}), x.dtype);
  if (params.m == 0 || raw.empty()) return bias_alone(out, bias);
  const Rows rows = vector_rows(call, x);
  const Argument aligned = aligned_rows(call, raw, 1, 2);
  params.x = rows.data;
  params.x_stride = rows.stride;
  params.raw = static_cast<const uint8_t*>(aligned.data());
  params.raw_stride = stride_of(aligned, 0, raw.size(1));
  params.out = output_data(out);
  call.launch([&](const auto& context) { return q4_0_matmul(params, context); });
  return out;
}

const Registration kOps = {
    {"linear(Tensor x, " + weight_schema("weight") + ", Tensor? bias, bool backward, str caller) -> Tensor",
     TORCH_BOX(&packed_matmul)},
    {"dense_matmul(Tensor x, Tensor weight, Tensor? bias) -> Tensor", TORCH_BOX(&dense_matmul)},
    {"expert_matmul(Tensor x, Tensor ids, " + weight_schema("weight") +
         ", bool backward, bool sum_slots) -> Tensor",
     TORCH_BOX(&expert_matmul)},
    {"w4a4_matmul(Tensor x, Tensor raw, Tensor? bias) -> Tensor", TORCH_BOX(&w4a4_matmul)},
};

}  // namespace
}  // namespace lanewise::binding
