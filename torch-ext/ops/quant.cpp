// Conversions to and from MXFP4.
#include "ops/weights.h"
#include "quant/params.h"

namespace lanewise::binding {
namespace {

using mxfp4::kBlockBytes;
using mxfp4::kBlockSize;
using mxfp4::kGgufBlockBytes;
using BlocksAndScales = std::tuple<Tensor, Tensor>;

// Allocates the MXFP4 form of `source`, and points `params` at it.
template <class Params>
BlocksAndScales new_mxfp4(const Call& call, const Argument& source, int width, Params& params) {
  const int64_t row_blocks = blocks_per_row(call, source, width);
  const Tensor blocks = call.empty(source.shape_with(1, {row_blocks, kBlockBytes}), torch_uint8());
  const Tensor scales = call.empty(source.shape_with(1, {row_blocks}), torch_uint8());
  params.blocks = scales.numel();
  params.codes = output_data<uint8_t>(blocks);
  params.scales = output_data<uint8_t>(scales);
  return {blocks, scales};
}

// Points `params` at a given MXFP4 pair, and allocates its other form, with `width` elements for each block.
template <class Params>
Tensor read_mxfp4(Call& call, const Tensor& blocks_tensor, const Tensor& scales_tensor, int width,
                  TorchDType dtype, Params& params) {
  const Argument blocks = call.argument(kWeightNames.blocks, blocks_tensor);
  const Argument scales = call.argument(kWeightNames.scales, scales_tensor);
  check_mxfp4(call, blocks, scales);
  params.blocks = scales.tensor.numel();
  params.codes = input_run(call, blocks, kVectorBytes);
  params.scales = input_run(call, scales, 1);
  return call.empty(scales.shape_with(1, {scales.size(-1) * width}), dtype);
}

BlocksAndScales quantize(Tensor weight_tensor) {
  Call call("mxfp4_quantize", "weight", weight_tensor);
  const Argument weight = call.argument("weight", weight_tensor);
  Mxfp4Params params{};
  params.dtype = call.float_dtype(weight);
  const BlocksAndScales packed = new_mxfp4(call, weight, kBlockSize, params);
  if (params.blocks == 0) return packed;
  params.values = input_run<void>(call, weight, kVectorBytes);
  call.launch([&](const auto& context) { return mxfp4_quantize(params, context); });
  return packed;
}

Tensor dequantize(Tensor blocks, Tensor scales, torch::headeronly::ScalarType scalar_type) {
  Call call("mxfp4_dequantize", kWeightNames.blocks, blocks);
  Mxfp4Params params{};
  params.dtype = dequantized_dtype(call, scalar_type);
  const Tensor values = read_mxfp4(call, blocks, scales, kBlockSize, torch_dtype(params.dtype), params);
  if (params.blocks == 0) return values;
  params.values = output_data(values);
  call.launch([&](const auto& context) { return mxfp4_dequantize(params, context); });
  return values;
}

BlocksAndScales from_gguf(Tensor raw_tensor) {
  Call call("mxfp4_from_gguf", "raw", raw_tensor);
  const Argument raw = call.argument("raw", raw_tensor);
  call.check_dtype(raw, torch_uint8());
  GgufParams params{};
  const BlocksAndScales packed = new_mxfp4(call, raw, kGgufBlockBytes, params);
  if (params.blocks == 0) return packed;
  params.raw = input_run(call, raw, 1);
  call.launch([&](const auto& context) { return mxfp4_from_gguf(params, context); });
  return packed;
}

Tensor to_gguf(Tensor blocks, Tensor scales) {
  Call call("mxfp4_to_gguf", kWeightNames.blocks, blocks);
  GgufParams params{};
  const Tensor raw = read_mxfp4(call, blocks, scales, kGgufBlockBytes, torch_uint8(), params);
  if (params.blocks == 0) return raw;
  params.raw = output_data<uint8_t>(raw);
  call.launch([&](const auto& context) { return mxfp4_to_gguf(params, context); });
  return raw;
}

const Registration kOps = {
    {"mxfp4_quantize(Tensor weight) -> (Tensor, Tensor)", TORCH_BOX(&quantize)},
    {"mxfp4_dequantize(Tensor blocks, Tensor scales, ScalarType dtype) -> Tensor", TORCH_BOX(&dequantize)},
    {"mxfp4_from_gguf(Tensor raw) -> (Tensor, Tensor)", TORCH_BOX(&from_gguf)},
    {"mxfp4_to_gguf(Tensor blocks, Tensor scales) -> Tensor", TORCH_BOX(&to_gguf)},
};

}  // namespace
}  // namespace lanewise::binding
