// The small steps between a decoder's matmuls. Each is about ten kernels in eager PyTorch.
#pragma once

#include "arch/context.h"

namespace lanewise {

inline constexpr int64_t kMaxTokenwiseRows = INT32_MAX, kMaxTokenwiseWidth = 1 << 24;

// out = x / sqrt(mean(x^2) + epsilon) * (weight + weight_offset), over each row.
struct RmsNormParams {
  DType dtype;
  int rows, width;   // Both above 0; width is a multiple of 8.
  const void* x;     // Each row on a 16-byte boundary.
  int64_t x_stride;  // In elements.
  Floats weight;     // [width], in x's dtype or f32, or absent for ones. On a GPU it is 16-byte aligned.
  float epsilon, weight_offset;
  void* out;  // [rows, width], contiguous.
};

// Rows that start on 16-byte boundaries. Strides are in elements.
struct TokenRows {
  const void* data;
  int64_t batch_stride, token_stride, head_stride;

  LANEWISE_INLINE int64_t start(int batch, int token, int head) const {
    return batch * batch_stride + token * token_stride + head * head_stride;
  }
};

struct RotatedHeads {
  TokenRows in;
  int heads;
  void* out;  // [batch, tokens, heads, head_size], contiguous.
};

// Rotates each head's halves (a, b) to (a cos - b sin, b cos + a sin).
struct RotaryParams {
  DType dtype;
  int batch, tokens, head_size;  // All above 0; head_size is a multiple of 16.
  RotatedHeads q, k;             // Together they have at least one head.
  TokenRows cos, sin;            // In the heads' dtype, with a head stride of 0.
  int second_angles;             // Where b's angles start in a row of cos or sin: 0, or head_size / 2.
};

Status rms_norm(const RmsNormParams& params, const cpu::Context& context);
Status rms_norm(const RmsNormParams& params, const gpu::Context& context);
Status rotary(const RotaryParams& params, const cpu::Context& context);
Status rotary(const RotaryParams& params, const gpu::Context& context);

}  // namespace lanewise
