// The table of planar formats, and the conversions to and from them.
#include "ops/formats.h"

#include "binding/text.h"
#include "formats/half_blocks.h"
#include "formats/list.h"
#include "ops/weights.h"
#include "quant/planar_params.h"

namespace lanewise::binding {
namespace {

using planar::kUnitWeights;
using CodesAndScales = std::tuple<Tensor, Tensor>;

// A format with groups has an entry for each size of them.
const std::vector<PlanarFormat>& planar_formats() {
  static const std::vector<PlanarFormat> formats = [] {
    std::vector<PlanarFormat> all;
    planar::for_each(planar::Formats{}, [&](auto format, int place) {
      using Format = decltype(format);
      for (int shift = 0; shift <= Format::kMaxGroupShift; ++shift) {
        const std::string group = Format::kMaxGroupShift ? "_g" + text_of(kUnitWeights << shift) : "";
        all.push_back({Format::kName + group, place, shift,
                       Format::Codes::kLowWords + Format::Codes::kHighWords, Format::kGguf.block_units,
                       Format::kGguf, Format::kCanQuantize, planar::Layout::of<Format>});
        if constexpr (planar::kHasHalfBlocks<Format>) {
          PlanarFormat halved = all.back();
          halved.name += "_g128";
          halved.gguf.id = -1;
          halved.layout_of = planar::Layout::of<planar::HalfBlocks<Format>>;
          all.push_back(halved);
        }
      }
    });
    return all;
  }();
  return formats;
}

// A line for each: the fields of functional/formats.py's Format.
std::string weight_formats() {
  std::string lines;
  int code = kFirstPlanarCode;
  for (const PlanarFormat& format : planar_formats()) {
    const planar::Layout layout = format.layout(format.block_units);
    lines += format.name;
    for (const int field :
         {code++, format.bits, format.block_units * kUnitWeights, format.gguf.id, format.gguf.block_bytes,
          int{format.can_quantize}, layout.word_shift, layout.half_shift})
      lines += " " + text_of(field);
    lines += "\n";
  }
  return lines;
}

// Allocates the packed form of `source`, whose rows hold `blocks` blocks each.
CodesAndScales new_planar(const Call& call, const Argument& source, const PlanarFormat& format,
                          int64_t blocks, PlanarRows& rows) {
  const int k =
      call.bounded(source, blocks * format.block_units * kUnitWeights, "input features", kMaxLinearFeatures);
  const planar::Layout layout = format.layout(k / kUnitWeights);
  const Tensor codes = call.empty(source.shape_with(1, {layout.code_bytes}), torch_uint8());
  const Tensor scales = call.empty(source.shape_with(1, {layout.scale_bytes}), torch_uint8());
  // The kernels leave padding alone, and equal weights should give equal files.
  if (layout.code_bytes != 4 * format.bits * layout.units) zeroed(codes);
  if (layout.half_shift >= 0 && ceil_div(layout.units, 1 << layout.half_shift) % 2) zeroed(scales);
  rows = {layout,
          row_count(source),
          output_data<uint8_t>(codes),
          output_data<uint8_t>(scales),
          layout.code_bytes,
          layout.scale_bytes};
  return {codes, scales};
}

CodesAndScales from_gguf(Tensor raw_tensor, int64_t code, StringHandle caller_handle) {
  const std::string caller = take_text(caller_handle);
  Call call(caller.c_str(), "raw", raw_tensor);
  const Argument raw = call.argument("raw", raw_tensor);
  const PlanarFormat& format = planar_format(call, code);
  call.check(format.gguf.id >= 0, "GGUF has no ", format.name);
  call.check_dtype(raw, torch_uint8());
  FromGgufParams params{};
  const CodesAndScales packed =
      new_planar(call, raw, format, blocks_per_row(call, raw, format.gguf.block_bytes), params.rows);
  if (raw.empty()) return packed;
  params.raw = contiguous<uint8_t>(call, raw, 1);
  call.launch([&](const auto& context) { return planar_from_gguf(params, context); });
  return packed;
}

CodesAndScales quantize(Tensor weight_tensor, Tensor largest, int64_t code) {
  Call call("quantize", "weight", weight_tensor);
  const Argument weight = call.argument("weight", weight_tensor);
  const PlanarFormat& format = planar_format(call, code);
  call.check(format.can_quantize, "there is no quantizer for ", format.name);
  call.check(weight.dims() >= 2, weight, " must have shape [..., N, K]");
  QuantizeParams params{};
  params.values.dtype = call.float_dtype(weight);
  const CodesAndScales packed = new_planar(
      call, weight, format, blocks_per_row(call, weight, format.block_units * kUnitWeights), params.rows);
  if (weight.empty()) return packed;
  params.values.data = contiguous(call, weight, element_bytes(weight.dtype));
  params.largest = floats(call, "largest", largest, weight.shape_with(2, {}), "[...]");
  params.matrix_rows = weight.size(-2);
  call.launch([&](const auto& context) { return planar_quantize(params, context); });
  return packed;
}

Tensor dequantize(Tensor codes_tensor, Tensor scales_tensor, int64_t code,
                  torch::headeronly::ScalarType scalar_type) {
  Call call("dequantize", kWeightNames.codes, codes_tensor);
  const Argument codes = call.argument(kWeightNames.codes, codes_tensor);
  const Argument scales = call.argument(kWeightNames.scales, scales_tensor);
  const planar::Layout layout = planar_layout(call, codes, scales, code);
  const DType dtype = dequantized_dtype(call, scalar_type);
  const Tensor values = call.empty(codes.shape_with(1, {layout.units * kUnitWeights}), torch_dtype(dtype));
  if (values.numel() == 0) return values;
  const DequantizeParams params{
      {layout, row_count(codes), input_run(call, codes, weight_alignment(call, codes)),
       input_run(call, scales, planar_scale_alignment(call)), layout.code_bytes, layout.scale_bytes},
      0,
      layout.units,
      dtype,
      output_data(values)};
  call.launch([&](const auto& context) { return planar_dequantize(params, context); });
  return values;
}

const Registration kOps = {
    {"weight_formats() -> str", TORCH_BOX(&weight_formats)},
    {"from_gguf(Tensor raw, int format, str caller) -> (Tensor, Tensor)", TORCH_BOX(&from_gguf)},
    {"quantize(Tensor weight, Tensor largest, int format) -> (Tensor, Tensor)", TORCH_BOX(&quantize)},
    {"dequantize(Tensor codes, Tensor scales, int format, ScalarType dtype) -> Tensor",
     TORCH_BOX(&dequantize)},
};

}  // namespace

const PlanarFormat& planar_format(const Call& call, int64_t code) {
  const uint64_t place = code - kFirstPlanarCode;
  call.check(place < planar_formats().size(), "no planar format has the code ", code);
  return planar_formats()[place];
}

planar::Layout planar_layout(const Call& call, const Argument& codes, const Argument& scales, int64_t code) {
  const PlanarFormat& format = planar_format(call, code);
  call.check_dtype(codes, torch_uint8());
  call.check_dtype(scales, torch_uint8());
  call.check(codes.dims() > 0, codes, " must have shape [..., N, bytes]");
  const int k = call.bounded(codes, codes.size(-1) / (4 * format.bits) * kUnitWeights, "input features",
                             kMaxLinearFeatures);
  const planar::Layout layout = format.layout(k / kUnitWeights);
  call.check(layout.code_bytes == codes.size(-1) && layout.units % format.block_units == 0, codes,
             " must have rows of whole ", format.name, " blocks");
  call.check(scales.dims() == codes.dims() && scales.size(-1) == layout.scale_bytes &&
                 std::equal(codes.sizes.begin(), codes.sizes.end() - 1, scales.sizes.begin()),
             scales, " must have the rows of ", codes, ", with ", layout.scale_bytes, " bytes in each for ",
             format.name);
  return layout;
}

}  // namespace lanewise::binding
