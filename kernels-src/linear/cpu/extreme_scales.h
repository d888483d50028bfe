// The slow pass for MXFP4 blocks whose scale cannot be multiplied into their weights. The largest scales
// overflow f32, and the smallest give products that the bf16 dot product flushes to zero. Kernels that fold
// scales read such blocks as zeros, and this pass adds them. In trained models, only blocks of zeros have
// such scales.
#pragma once

#include <cstring>

#include "formats/mxfp4/tables.h"
#include "linear/cpu/product.h"

namespace lanewise::cpu {

// Adds one block of weights. `matrix` starts at the tile's expert, and `rows` holds the tile's inputs.
inline void add_block(const Matrices& matrix, int weight_row, int block, const void* const* rows, DType dtype,
                      const Tile& tile, TileSums& sums) {
  const uint8_t* codes = matrix.data + weight_row * matrix.row_stride + block * mxfp4::kBlockBytes;
  uint64_t halves[2];
  std::memcpy(halves, codes, sizeof halves);
  if (((halves[0] | halves[1]) & 0x7777777777777777) == 0) return;
  const float scale = mxfp4::scale_value(matrix.scales[weight_row * matrix.scale_row_stride + block]);
  for (int i = 0; i < mxfp4::kBlockSize; ++i) {
    const float weight = mxfp4::code_value(codes[i / 2] >> 4 * (i % 2) & 15);
    if (weight == 0) continue;
    const int at = block * mxfp4::kBlockSize + i;
    const int input = matrix.is_k_major ? at : weight_row, column = matrix.is_k_major ? weight_row : at;
    for (int r = 0; r < tile.row_count; ++r) {
      const double term = double{value_at({rows[r], dtype}, input)} * weight * scale;
      sums[r][column - tile.first_column] += static_cast<float>(term);
    }
  }
}

// Inlined, so that each instruction set vectorizes the scan.
LANEWISE_INLINE void add_extreme_blocks(const Matrices& matrix, const void* const* rows, DType dtype,
                                        const Tile& tile, TileSums& sums) {
  const bool is_k_major = matrix.is_k_major;
  const int first_weight_row = is_k_major ? tile.first_column : 0,
            weight_rows = is_k_major ? tile.columns : matrix.size_k;
  const int first_block = is_k_major ? 0 : tile.first_column / mxfp4::kBlockSize;
  const int blocks = (is_k_major ? matrix.size_k : tile.columns) / mxfp4::kBlockSize;
  for (int weight_row = first_weight_row; weight_row < first_weight_row + weight_rows; ++weight_row) {
    const uint8_t* scales = matrix.scales + weight_row * matrix.scale_row_stride + first_block;
    uint8_t found = 0;
    for (int b = 0; b < blocks; ++b) found |= is_extreme(scales[b]);
    for (int b = 0; found && b < blocks; ++b) {
      if (is_extreme(scales[b])) add_block(matrix, weight_row, first_block + b, rows, dtype, tile, sums);
    }
  }
}

}  // namespace lanewise::cpu
