#pragma once

#include "arch/context.h"

namespace lanewise {

// A run of MXFP4 blocks and the values that they stand for. Values and codes are 16-byte aligned.
struct Mxfp4Params {
  DType dtype;  // Any of the three, on every device.
  int64_t blocks;
  void* values;     // [blocks, 32]
  uint8_t* codes;   // [blocks, 16]
  uint8_t* scales;  // [blocks]
};

// The same run in GGUF's layout: a scale byte, then 16 bytes that each pair element j with j + 16.
struct GgufParams {
  int64_t blocks;
  uint8_t* raw;     // [blocks, 17], with no alignment.
  uint8_t* codes;   // [blocks, 16], 16-byte aligned.
  uint8_t* scales;  // [blocks]
};

Status mxfp4_quantize(const Mxfp4Params& params, const cpu::Context& context);
Status mxfp4_quantize(const Mxfp4Params& params, const gpu::Context& context);
Status mxfp4_dequantize(const Mxfp4Params& params, const cpu::Context& context);
Status mxfp4_dequantize(const Mxfp4Params& params, const gpu::Context& context);
Status mxfp4_from_gguf(const GgufParams& params, const cpu::Context& context);
Status mxfp4_from_gguf(const GgufParams& params, const gpu::Context& context);
Status mxfp4_to_gguf(const GgufParams& params, const cpu::Context& context);
Status mxfp4_to_gguf(const GgufParams& params, const gpu::Context& context);

}  // namespace lanewise
