// Chooses the kernel for one tile. Compiled once for each instruction set.
// clang-format off
#include "arch/cpu/matrices_simd.h"
#include "arch/cpu/panels_simd.h"
#include "formats/steps_simd.h"
#include "formats/dense/decode_simd.h"
#include "formats/mxfp4/decode_simd.h"
#include "formats/planar_simd.h"
#include "linear/cpu/gemv_simd.h"
#include "linear/cpu/gemm_simd.h"
// clang-format on

// Whether the bf16 dot product might flush a tiny input to zero where a large weight makes it matter.
inline bool has_tiny_values(GatheredRows x) {
  U32 smallest = ~U32{};
  for (int row = 0; row < x.count; ++row) {
    for (int at = 0; at < x.length; at += kLanes) {
      const U32 below =
          U32(magnitude_of(load_floats(DType::kBF16, x.pointers[row], at, x.length))) - 1;  // 0 wraps.
      smallest = below < smallest ? below : smallest;
    }
  }
  return ~largest_lane(~smallest) < bit_cast<uint32_t>(0x1p-100f);
}

inline bool prefers_pairs(GatheredRows x) {
  return kHasPairDot && x.dtype == DType::kBF16 && has_fast_pair_dot() && !has_tiny_values(x);
}

template <class Weights>
void multiply_weights(const Weights& weights, const Matrices& matrix, GatheredRows x, const Tile& tile,
                      ProductBuffers& buffers, TileSums& sums) {
  using StepDot = std::conditional_t<Weights::kStepsAreBf16, Bf16Dot, FloatDot>;
  using BlockDot = std::conditional_t<Weights::kBlocksAreBf16, Bf16Dot, FloatDot>;
  // The GEMM pads the rows to a whole vector and packs the weights first, which pays only for many rows.
  if (x.count > kMaxGemvRows) {
    const auto multiply = prefers_pairs(x) ? gemm<BlockDot, Weights> : gemm<FloatDot, Weights>;
    multiply(weights, matrix.is_k_major, x, tile, buffers, sums);
  } else if (matrix.is_k_major) {
    const auto gemv = prefers_pairs(x) ? gemv_k_major<StepDot, Weights> : gemv_k_major<FloatDot, Weights>;
    return gemv(weights, x, tile, buffers, sums);
  } else {
    gemv_n_major(weights, x, tile, buffers, sums);
  }
  if (matrix.encoding == Encoding::kMxfp4) add_extreme_blocks(matrix, x.pointers, x.dtype, tile, sums);
}

// `matrix` starts at the tile's expert, and `rows` holds the tile's inputs.
inline void multiply_matrix(const Matrices& matrix, const void* const* rows, DType dtype, const Tile& tile,
                            ProductBuffers& buffers, TileSums& sums) {
  const GatheredRows x{rows, tile.row_count, dtype, matrix.size_k};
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
      return multiply(PlanarWeights{data, stride, matrix.scales, matrix.scale_row_stride, matrix.planar});
  }
}
