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

struct Q4MatmulParams {
  DType dtype;
  int m, n, k;         // All above 0; k is a multiple of 32.
  const void* x;       // [m, k], each row on a 16-byte boundary.
  int64_t x_stride;    // In elements.
  const uint8_t* raw;  // [n, k / 32 * 18], each row on a 2-byte boundary.
  int64_t raw_stride;
  Floats bias;  // [n]
  // Round each 32 activations to clamp(RNE(x / step), -7, 7), where step = amax / 7; both divisions are
  // IEEE f32. A block of zeros has step 0 and codes 0. One with a NaN or an infinity has a NaN step.
  bool int4_activations;
  void* out;  // [m, n], contiguous.
};

Status mxfp4_quantize(const Mxfp4Params& params, const cpu::Context& context);
Status mxfp4_quantize(const Mxfp4Params& params, const gpu::Context& context);
Status mxfp4_dequantize(const Mxfp4Params& params, const cpu::Context& context);
Status mxfp4_dequantize(const Mxfp4Params& params, const gpu::Context& context);
Status mxfp4_from_gguf(const GgufParams& params, const cpu::Context& context);
Status mxfp4_from_gguf(const GgufParams& params, const gpu::Context& context);
Status mxfp4_to_gguf(const GgufParams& params, const cpu::Context& context);
Status mxfp4_to_gguf(const GgufParams& params, const gpu::Context& context);
Status q4_0_matmul(const Q4MatmulParams& params, const cpu::Context& context);
Status q4_0_matmul(const Q4MatmulParams& params, const gpu::Context& context);

}  // namespace lanewise
