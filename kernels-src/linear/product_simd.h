// Chooses the kernel for one tile. Compiled once for each instruction set.
// clang-format off
#include "arch/cpu/lines_simd.h"
#include "arch/cpu/panels_simd.h"
#include "linear/formats_simd.h"
#include "linear/stream_simd.h"
#include "linear/blocked_simd.h"
// clang-format on

// Whether the bf16 dot product might flush a value that a large weight would have made count.
inline bool has_tiny_values(GatheredLines x) {
  U32 smallest = ~U32{};
  for (int row = 0; row < x.count; ++row) {
    for (int at = 0; at < x.length; at += kLanes) {
      const U32 below =
          U32(magnitude_of(load_floats(DType::kBF16, x.lines[row], at, x.length))) - 1;  // 0 wraps.
      smallest = below < smallest ? below : smallest;
    }
  }
  return ~largest_lane(~smallest) < bit_cast<uint32_t>(0x1p-100f);
}

inline bool prefers_pairs(GatheredLines x) {
  return kHasPairDot && x.dtype == DType::kBF16 && has_fast_pair_dot() && !has_tiny_values(x);
}

template <class Weights>
void multiply_weights(const Weights& weights, const Matrices& matrix, GatheredLines x, const Tile& tile,
                      ProductBuffers& buffers, TileSums& sums) {
  using StepDot = std::conditional_t<Weights::kStepsAreBf16, Bf16Dot, FloatDot>;
  using BlockDot = std::conditional_t<Weights::kBlocksAreBf16, Bf16Dot, FloatDot>;
  // The blocked kernel pads its rows to a whole vector, and writes the weights out before it uses them.
  if (x.count > kMaxStreamRows) {
    const auto multiply =
        prefers_pairs(x) ? multiply_blocked<BlockDot, Weights> : multiply_blocked<FloatDot, Weights>;
    multiply(weights, matrix.lines_are_columns, x, tile, buffers, sums);
  } else if (matrix.lines_are_columns) {
    const auto stream =
        prefers_pairs(x) ? stream_columns<StepDot, Weights> : stream_columns<FloatDot, Weights>;
    return stream(weights, x, tile, buffers, sums);
  } else {
    stream_depth(weights, x, tile, buffers, sums);
  }
  if (matrix.encoding == Encoding::kMxfp4) add_extreme_blocks(matrix, x.lines, x.dtype, tile, sums);
}

// `matrix` starts at the tile's expert, and `rows` holds the tile's inputs.
inline void multiply_matrix(const Matrices& matrix, const void* const* rows, DType dtype, const Tile& tile,
                            ProductBuffers& buffers, TileSums& sums) {
  const GatheredLines x{rows, tile.row_count, dtype, matrix.depth};
  const auto multiply = [&](const auto& weights) {
    multiply_weights(weights, matrix, x, tile, buffers, sums);
  };
  const uint8_t* data = matrix.data;
  const int64_t stride = matrix.line_stride;
  const int length = matrix.lines_are_columns ? matrix.depth : matrix.columns;
  switch (matrix.encoding) {
    case Encoding::kF32: return multiply(DenseWeights<DType::kF32>{{data, stride, length}});
    case Encoding::kBF16: return multiply(DenseWeights<DType::kBF16>{{data, stride, length}});
    case Encoding::kF16: return multiply(DenseWeights<DType::kF16>{{data, stride, length}});
    case Encoding::kMxfp4:
      return multiply(Mxfp4Weights{data, stride, matrix.scales, matrix.scale_line_stride});
    case Encoding::kQ4_0: return multiply(Q4Weights{data, stride});
  }
}
