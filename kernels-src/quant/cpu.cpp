// MXFP4 conversions on the CPU.
#include "arch/cpu/tasks.h"
#include "formats/mxfp4/tables.h"
#include "quant/params.h"

#define LANEWISE_SIMD_SOURCE "quant/convert_simd.h"
#include "arch/cpu/for_each_isa.h"

namespace lanewise {
namespace {

template <class Params>
Status convert(const Params& params, const cpu::Context& context, void (*blocks)(Params, int64_t, int64_t)) {
  context.parallel_for(params.blocks, cpu::grain_for(mxfp4::kBlockSize),
                       [&](int64_t begin, int64_t end) { blocks(params, begin, end); });
  return {};
}

void blocks_from_gguf(GgufParams params, int64_t begin, int64_t end) {
  for (int64_t i = begin; i < end; ++i) {
    mxfp4::block_from_gguf(params.raw + i * mxfp4::kGgufBlockBytes, params.codes + i * mxfp4::kBlockBytes,
                           params.scales[i]);
  }
}

void blocks_to_gguf(GgufParams params, int64_t begin, int64_t end) {
  for (int64_t i = begin; i < end; ++i) {
    mxfp4::block_to_gguf(params.codes + i * mxfp4::kBlockBytes, params.scales[i],
                         params.raw + i * mxfp4::kGgufBlockBytes);
  }
}

}  // namespace

Status mxfp4_quantize(const Mxfp4Params& params, const cpu::Context& context) {
  return convert(params, context, LANEWISE_FOR_ISA(context.isa, quantize_blocks));
}

Status mxfp4_dequantize(const Mxfp4Params& params, const cpu::Context& context) {
  return convert(params, context, LANEWISE_FOR_ISA(context.isa, dequantize_blocks));
}

Status mxfp4_from_gguf(const GgufParams& params, const cpu::Context& context) {
  return convert(params, context, blocks_from_gguf);
}

Status mxfp4_to_gguf(const GgufParams& params, const cpu::Context& context) {
  return convert(params, context, blocks_to_gguf);
}

}  // namespace lanewise
