// Rows times weights, where each row may pick its own expert. The packed matmul, the expert matmul and
// their gradients are this op, and the MoE layer is built from it.
#pragma once

#include "arch/context.h"
#include "formats/planes.h"

namespace lanewise {

inline constexpr int kMaxExperts = 4096;
inline constexpr int64_t kMaxLinearRows = int64_t{1} << 30;
inline constexpr int64_t kMaxLinearFeatures = int64_t{1} << 24;

enum class WeightFormat : uint8_t {
  kDense,   // The activations' dtype.
  kMxfp4,   // Two codes a byte along k, and a scale byte for each 32.
  kPlanar,  // Any other: see formats/planes.h.
};

// [experts, n, k], with n and k above 0. A stored row runs along the contiguous dimension, and on a GPU it
// starts on a 16-byte boundary. There, planar scales start on a 4-byte one, and MXFP4's anywhere. Strides
// count bytes, and may be 0.
struct Weights {
  WeightFormat format;
  bool is_transposed;  // n is contiguous, not k, and is a multiple of 8. Only for dense weights.
  int experts, n, k;   // k is a multiple of 8, or of 32 if packed.
  const uint8_t* data;
  int64_t expert_stride, row_stride;
  const uint8_t* scales;
  int64_t scale_expert_stride, scale_row_stride;
  planar::Layout planar;
};

// out = data + scale * product. Null data means the product alone.
struct Residual {
  const void* data = nullptr;  // As out is laid out, and in its dtype.
  float scale = 1.0f;
};

struct LinearParams {
  DType dtype;  // Of x and of dense weights.
  Weights weights;
  Floats bias;  // [experts, n], contiguous.
  // False: out[r] = W x + bias, from k values to n. True: out[r] = W^T x, from n values to k, with no bias.
  bool backward;

  // Row r reads x[r / rows_per_input]. Rows of x start on 16-byte boundaries, and hold zeros from their
  // length up to a multiple of 8.
  const void* x;
  int64_t x_stride;  // In elements.
  int rows, rows_per_input;
  // Row r uses expert ids[r], or expert 0 when absent. An id outside [0, experts) gives a row of zeros.
  Indices ids;

  // Each rows_per_output consecutive rows are summed, in order and in f32, into one row of out.
  int rows_per_output;
  void* out;  // [rows / rows_per_output, n or k], contiguous, in dtype.
};

Status linear(const LinearParams& params, const cpu::Context& context);
Status linear(const LinearParams& params, const gpu::Context& context);

// Whether the caller should rather expand the weights, and multiply with torch's GEMM.
inline bool prefers_slabs(const LinearParams&, const cpu::Context&) { return false; }
bool prefers_slabs(const LinearParams& params, const gpu::Context& context);

// Q4_0 weights times activations that are rounded to four bits too. Each 32 become clamp(RNE(x / step), -7,
// 7), where step = amax / 7; both divisions are IEEE f32. A block of zeros has step 0 and codes 0. One with a
// NaN or an infinity has a NaN step.
struct Q4MatmulParams {
  DType dtype;
  int m, n, k;         // All above 0; k is a multiple of 32.
  const void* x;       // [m, k], each row on a 16-byte boundary.
  int64_t x_stride;    // In elements.
  const uint8_t* raw;  // [n, k / 32 * 18], each row on a 2-byte boundary.
  int64_t raw_stride;
  Floats bias;  // [n]
  void* out;    // [m, n], contiguous.
};

Status q4_0_matmul(const Q4MatmulParams& params, const cpu::Context& context);
Status q4_0_matmul(const Q4MatmulParams& params, const gpu::Context& context);

}  // namespace lanewise
