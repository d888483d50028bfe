// MXFP4 blocks whose scale cannot be folded into their weights: the largest scales overflow f32, and the
// smallest give products that the bf16 dot product flushes. Kernels that fold scales read such blocks as
// zeros, and this slow pass adds them. Trained models have none, but for blocks of zeros.
#pragma once

#include <cstring>

#include "arch/cpu/nibbles.h"
#include "linear/cpu_product.h"
#include "quant/mxfp4.h"

namespace lanewise::cpu {

constexpr bool is_extreme(uint8_t scale) { return (scale < 32) | (scale == 253) | (scale == 254); }

// For each scale byte that is not extreme: its value, and the bf16 bits of each code times that value.
struct FoldedScales {
  alignas(kCacheLineBytes) uint16_t weights[256][16] = {};
  float scales[256] = {};

  constexpr FoldedScales() {
    for (int scale = 0; scale < 256; ++scale) {
      if (is_extreme(static_cast<uint8_t>(scale))) continue;
      scales[scale] = kMxfp4Scales.values[scale];
      for (int code = 0; code < 16; ++code) {
        weights[scale][code] =
            static_cast<uint16_t>(code % 8 == 0 ? 0 : kMxfp4Values.values[code] + (scale - 127) * 0x80);
      }
    }
    for (uint16_t& weight : weights[mxfp4::kNanScale]) weight = 0x7FC0;
  }
};

inline constexpr FoldedScales kFoldedScales;

// Adds one block of one line. `matrix` starts at the tile's expert, and `rows` holds the tile's inputs.
inline void add_block(const Matrices& matrix, int line, int block, const void* const* rows, DType dtype,
                      const Tile& tile, TileSums& sums) {
  const uint8_t* codes = matrix.data + line * matrix.line_stride + block * mxfp4::kBlockBytes;
  uint64_t halves[2];
  std::memcpy(halves, codes, sizeof halves);
  if (((halves[0] | halves[1]) & 0x7777777777777777) == 0) return;
  const float scale = mxfp4::scale_value(matrix.scales[line * matrix.scale_line_stride + block]);
  for (int i = 0; i < mxfp4::kBlockSize; ++i) {
    const float weight = mxfp4::code_value(codes[i / 2] >> 4 * (i % 2) & 15);
    if (weight == 0) continue;
    const int at = block * mxfp4::kBlockSize + i;
    const int input = matrix.lines_are_columns ? at : line, column = matrix.lines_are_columns ? line : at;
    for (int r = 0; r < tile.row_count; ++r) {
      const double term = double{value_at({rows[r], dtype}, input)} * weight * scale;
      sums[r][column - tile.first_column] += static_cast<float>(term);
    }
  }
}

// Inlined, so that each instruction set vectorizes the scan.
LANEWISE_INLINE void add_extreme_blocks(const Matrices& matrix, const void* const* rows, DType dtype,
                                        const Tile& tile, TileSums& sums) {
  const bool by_line = matrix.lines_are_columns;
  const int first_line = by_line ? tile.first_column : 0, lines = by_line ? tile.columns : matrix.depth;
  const int first_block = by_line ? 0 : tile.first_column / mxfp4::kBlockSize;
  const int blocks = (by_line ? matrix.depth : tile.columns) / mxfp4::kBlockSize;
  for (int line = first_line; line < first_line + lines; ++line) {
    const uint8_t* scales = matrix.scales + line * matrix.scale_line_stride + first_block;
    uint8_t found = 0;
    for (int b = 0; b < blocks; ++b) found |= is_extreme(scales[b]);
    for (int b = 0; found && b < blocks; ++b) {
      if (is_extreme(scales[b])) add_block(matrix, line, first_block + b, rows, dtype, tile, sums);
    }
  }
}

}  // namespace lanewise::cpu
