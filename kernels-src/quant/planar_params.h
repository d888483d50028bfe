// Conversions to and from the planar formats.
#pragma once

#include "arch/context.h"
#include "formats/planes.h"

namespace lanewise {

// On a GPU, and wherever they are written, rows of codes are 16-byte aligned and rows of scales 4-byte.
struct PlanarRows {
  planar::Layout layout;
  int64_t count;
  uint8_t *codes, *scales;
  int64_t code_stride, scale_stride;  // In bytes.
};

// Neither this nor QuantizeParams writes the rows' padding.
struct FromGgufParams {
  PlanarRows rows;
  const uint8_t* raw;  // The rows' blocks, contiguous, with no alignment.
};

struct QuantizeParams {
  PlanarRows rows;
  Floats values;   // [count, K], contiguous.
  Floats largest;  // The largest magnitude of each run of `matrix_rows` rows.
  int64_t matrix_rows;
};

// Of each row, the `units` units from `first_unit` on.
struct DequantizeParams {
  PlanarRows rows;
  int first_unit, units;
  DType dtype;
  void* values;  // [count, units, 32], contiguous and 16-byte aligned.
};

Status planar_from_gguf(const FromGgufParams& params, const cpu::Context& context);
Status planar_from_gguf(const FromGgufParams& params, const gpu::Context& context);
Status planar_quantize(const QuantizeParams& params, const cpu::Context& context);
Status planar_quantize(const QuantizeParams& params, const gpu::Context& context);
Status planar_dequantize(const DequantizeParams& params, const cpu::Context& context);
Status planar_dequantize(const DequantizeParams& params, const gpu::Context& context);

}  // namespace lanewise
