// A large product on a GPU: expands a packed weight one slab at a time, and lets torch's GEMM multiply it.
// With this many rows the expansion is a small part of the time, and torch reaches the vendor's best kernels.
#pragma once

#include <array>

#include "ops/weights.h"
#include "quant/params.h"
#include "quant/planar_params.h"

#pragma GCC visibility push(hidden)
namespace lanewise::binding {

// The most that the target cards' last-level caches hold. Half of it leaves Hopper's GEMM too few tiles.
inline constexpr int64_t kSlabBytes = 32 << 20;

inline bool suits_slabs(Call& call, const LinearParams& params) {
  if (!call.on_gpu()) return false;
  const Weights& weights = params.weights;
  // torch's GEMM would round any other bias.
  if (params.bias.data && params.bias.dtype != params.dtype) return false;
  // MXFP4 expands only as one run of blocks.
  const bool is_one_run = !params.backward && weights.row_stride == weights.k / 2 &&
                          weights.scale_row_stride == weights.k / mxfp4::kBlockSize;
  if (weights.format == WeightFormat::kMxfp4 && !is_one_run) return false;
  bool suits = false;
  call.launch([&](const auto& context) {
    suits = prefers_slabs(params, context);
    return Status{};
  });
  return suits;
}

// Expands the weights of `count` outputs, from `first` on.
inline void expand(Call& call, const LinearParams& params, int64_t first, int64_t count, void* slab) {
  const Weights& weights = params.weights;
  const int64_t row = params.backward ? 0 : first;
  uint8_t* codes = const_cast<uint8_t*>(weights.data) + row * weights.row_stride;
  uint8_t* scales = const_cast<uint8_t*>(weights.scales) + row * weights.scale_row_stride;
  if (weights.format == WeightFormat::kMxfp4) {
    const Mxfp4Params run{params.dtype, count * weights.scale_row_stride, slab, codes, scales};
    return call.launch([&](const auto& context) { return mxfp4_dequantize(run, context); });
  }
  DequantizeParams part{{weights.planar, params.backward ? weights.n : count, codes, scales,
                         weights.row_stride, weights.scale_row_stride},
                        0,
                        weights.planar.units,
                        params.dtype,
                        slab};
  if (params.backward) {
    part.first_unit = static_cast<int>(first / planar::kUnitWeights);
    part.units = static_cast<int>(count / planar::kUnitWeights);
  }
  call.launch([&](const auto& context) { return planar_dequantize(part, context); });
}

inline Tensor narrowed(const Tensor& tensor, int64_t dim, int64_t start, int64_t length) {
  AtenTensorHandle handle;
  TORCH_ERROR_CODE_CHECK(aoti_torch_aten_narrow(tensor.get(), dim, start, length, &handle));
  return Tensor(handle);
}

inline Tensor as_matrix(const Call& call, const Argument& x) {
  const int64_t rows = row_count(x), length = x.size(-1);
  if (const auto stride = row_stride(x))
    return restrided(x.tensor, {rows, length}, {*stride, x.strides.back()});
  const Tensor copy = call.empty(x.sizes, x.dtype);
  copy_into(copy, x.tensor);
  return restrided(copy, {rows, length}, {length, 1});
}

// out = x @ weight.T + bias, on views.
inline void linear_into(const Call& call, const Tensor& out, const Tensor& x, const Tensor& weight,
                        const OptionalTensor& bias) {
  using torch::stable::detail::from;
  std::array<StableIValue, 4> stack{from(x), from(weight), from(bias), from(out)};
  call.check(
      torch_call_dispatcher("aten::linear", "out", stack.data(), TORCH_ABI_VERSION) == AOTI_TORCH_SUCCESS,
      "torch's GEMM failed, perhaps out of memory");
  torch::stable::detail::to<Tensor>(stack[0]);  // Releases the result's handle.
}

// A slab has all the weights of some outputs, so no sum is rounded twice.
inline void multiply_slabs(Call& call, const LinearParams& params, const Argument& x,
                           const OptionalTensor& bias, const Tensor& out) {
  const Weights& weights = params.weights;
  const int64_t inputs = params.backward ? weights.n : weights.k,
                outputs = params.backward ? weights.k : weights.n;
  constexpr int64_t kGrain = 256;  // Whole tiles of the GEMM, and whole units.
  const int64_t most = greater(kSlabBytes / (2 * inputs) / kGrain, int64_t{1}) * kGrain;
  const int64_t size = lesser(round_up(ceil_div(outputs, ceil_div(outputs, most)), kGrain), outputs);
  const Tensor slab = call.empty({size * inputs}, torch_dtype(params.dtype));
  const Tensor rows = as_matrix(call, x), matrix = restrided(out, {params.rows, outputs}, {outputs, 1});

  for (int64_t first = 0; first < outputs; first += size) {
    const int64_t count = lesser(size, outputs - first);
    expand(call, params, first, count, output_data(slab));
    const Tensor weight =
        restrided(slab, {count, inputs}, params.backward ? Shape{1, count} : Shape{inputs, 1});
    const Tensor columns = narrowed(matrix, 1, first, count);
    // Into a strided output, torch rounds the product before it adds the bias.
    const bool is_apart = bias && count < outputs;
    const Tensor result = is_apart ? call.empty({params.rows, count}, x.dtype) : columns;
    linear_into(call, result, rows, weight,
                bias ? OptionalTensor(narrowed(*bias, 0, first, count)) : std::nullopt);
    if (is_apart) copy_into(columns, result);
  }
}

}  // namespace lanewise::binding
#pragma GCC visibility pop
