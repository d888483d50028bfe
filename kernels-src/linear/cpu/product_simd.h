// Chooses the kernel for one tile. Compiled once for each instruction set.
// clang-format off
#include "arch/cpu/matrices_simd.h"
#include "arch/cpu/panels_simd.h"
#include "arch/cpu/bytes_simd.h"
#include "arch/cpu/integers_simd.h"
#include "formats/steps_simd.h"
#include "formats/lane_factors_simd.h"
#include "formats/row_factors_simd.h"
#include "formats/units_simd.h"
#include "formats/dense/decode_simd.h"
#include "formats/mxfp4/decode_simd.h"
#include "formats/planar_simd.h"
#include "linear/cpu/inputs_simd.h"
#include "linear/cpu/gemv_simd.h"
#include "linear/cpu/digits_simd.h"
#include "linear/cpu/gemm_simd.h"
// clang-format on

template <class Weights>
using StepDot = std::conditional_t<Weights::kStepsAreBf16, Bf16Dot, FloatDot>;

template <class Weights>
void multiply_weights(const Weights& weights, const Matrices& matrix, GatheredRows x, const Tile& tile,
                      ProductBuffers& buffers, TileSums& sums) {
  using BlockDot = std::conditional_t<Weights::kBlocksAreBf16, Bf16Dot, FloatDot>;
  // The GEMM pads the rows to a whole vector and packs the weights first, which pays only for many rows.
  if (x.count > kMaxGemvRows) {
    const auto multiply = prefers_pairs(x) ? gemm<BlockDot, Weights> : gemm<FloatDot, Weights>;
    multiply(weights, matrix.is_k_major, x, tile, buffers, sums);
  } else if (matrix.is_k_major) {
    const auto gemv =
        prefers_pairs(x) ? gemv_k_major<StepDot<Weights>, Weights> : gemv_k_major<FloatDot, Weights>;
    return gemv(weights, x, tile, buffers, sums);
  } else {
    gemv_n_major(weights, x, tile, buffers, sums);
  }
  if (matrix.encoding == Encoding::kMxfp4) add_extreme_blocks(matrix, x.pointers, x.dtype, tile, sums);
}

template <class Codes>
void gemv_planar(const PlanarWeights& weights, GatheredRows x, const Tile& tile, ProductBuffers& buffers,
                 TileSums& sums) {
  using Decoder = decltype(step_decoder<Codes>(weights));
  const auto gemv = has_pairs(x) ? gemv_k_major<StepDot<Decoder>, Decoder> : gemv_k_major<FloatDot, Decoder>;
  gemv(step_decoder<Codes>(weights), x, tile, buffers, sums);
}

inline void multiply_planar(const PlanarWeights& weights, bool is_k_major, GatheredRows x, const Tile& tile,
                            ProductBuffers& buffers, TileSums& sums) {
  if (x.count <= kMaxGemvRows) {
    if (!is_k_major) return gemv_n_major(weights, x, tile, buffers, sums);
    // The GEMV adds offsets apart, which would turn an infinite input into NaN. The GEMM takes any value.
    if (is_ordinary(x)) {
      decltype(&gemv_planar<planar::Int4>) gemv = nullptr;
      planar::with_codes(weights.layout.format, [&](auto codes) { gemv = gemv_planar<decltype(codes)>; });
      return gemv(weights, x, tile, buffers, sums);
    }
  }
  const auto multiply = prefers_pairs(x) ? gemm<Bf16Dot, PlanarWeights> : gemm<FloatDot, PlanarWeights>;
  multiply(weights, is_k_major, x, tile, buffers, sums);
}

// `matrix` starts at the tile's expert, and `rows` holds the tile's inputs.
inline void multiply_matrix(const Matrices& matrix, const void* const* rows, DType dtype, const Tile& tile,
                            ProductBuffers& buffers, TileSums& sums) {
  const GatheredRows x{rows, tile.row_count, dtype, matrix.size_k};
  if (try_digit_gemv(matrix, x, tile, buffers, sums[0])) return;
  const auto multiply = [&](const auto& weights) {
    multiply_weights(weights, matrix, x, tile, buffers, sums);
  };
  const uint8_t* data = matrix.data;
  const int64_t stride = matrix.row_stride;
  const int length = matrix.is_k_major ? matrix.size_k : matrix.columns;
  switch (matrix.encoding) {
    case Encoding::kF32: return multiply(DenseWeights<DType::kF32>{{data, stride, length}});
    case Encoding::kBF16: return multiply(DenseWeights<DType::kBF16>{{data, stride, length}});
    case Encoding::kF16: return multiply(DenseWeights<DType::kF16>{{data, stride, length}});
    case Encoding::kMxfp4:
      return multiply(Mxfp4Weights{data, stride, matrix.scales, matrix.scale_row_stride});
    case Encoding::kPlanar:
      return multiply_planar({data, stride, matrix.scales, matrix.scale_row_stride, matrix.planar},
                             matrix.is_k_major, x, tile, buffers, sums);
  }
}
