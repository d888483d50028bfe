// Matrix products of f32 panels in shared memory, by plain FMAs. No tensor core that we target multiplies
// f32.
//
// A panel is 64 x 64. Each of a block's four warps takes 16 rows of the left panel, and all of the right one.
#pragma once

#include "arch/row_copies.cuh"
#include "attention/choose.h"

namespace lanewise::attention {

using F32x4 = gpu::AlignedArray<float, 4>;

// A SwizzledTile counts 16-bit elements.
struct Panel : gpu::SwizzledTile<kF32Panel, 2 * kF32Panel> {
  static constexpr int kTiles = kF32Panel / 16;

  // Four floats: vector `own_vector + vector` of row `own_row + row`. The first of each pair varies by lane.
  LANEWISE_DEVICE F32x4& at(int own_row, int row, int own_vector, int vector) const {
    return *gpu::shared_at<F32x4>(offset(place(own_row, own_vector), place(row, vector)));
  }

  // The warp's rows pass to and from accumulators, which is the form that masks and the softmax work on.
  LANEWISE_DEVICE gpu::Accumulator read(int tile) const {
    gpu::Accumulator values;
    LANEWISE_UNROLL
    for (int i = 0; i < values.kValues; ++i) values.values[i] = value_at(tile, i);
    return values;
  }

  LANEWISE_DEVICE void write(int tile, const gpu::Accumulator& values) const {
    LANEWISE_UNROLL
    for (int i = 0; i < values.kValues; ++i) value_at(tile, i) = values.values[i];
  }

  LANEWISE_DEVICE float& at(uint32_t row, uint32_t column) const {
    return gpu::shared_at<float>(base + place(row, column / 4))[column % 4];
  }

 private:
  LANEWISE_DEVICE float& value_at(int tile, int i) const {
    using gpu::Accumulator;
    return at(gpu::opaque(16 * gpu::warp_id() + Accumulator::row(Accumulator::slot_of(i))),
              16 * tile + Accumulator::column(i));
  }
};

// row_at(i) gives row i of the panel, which has `columns` floats. A wait_for_copies and a barrier must
// follow.
template <class RowAt>
LANEWISE_DEVICE void copy_panel(Panel panel, int columns, RowAt row_at) {
  gpu::TileCopy<Panel, kF32Threads> copy;
  gpu::start_row_copies<4>(copy, panel, columns, row_at);
  gpu::commit_copies();
  copy.finish(panel);
}

// A warp's 16 x 64 results. A lane has every fourth row, and an eighth of the columns.
struct PanelSums {
  static constexpr int kRows = 4, kColumns = 8;

  float values[kRows][kColumns] = {};

  // NVIDIA serves a 16-byte load in half the time if lanes l and l ^ 1, or l and l ^ 2, share their address.
  // These two make that so for both operands.
  LANEWISE_DEVICE static int first_row() {
    return 16 * gpu::warp_id() + (gpu::lane_id() >> 1 & 1) + (gpu::lane_id() >> 3 & 2);
  }
  LANEWISE_DEVICE static int first_column() { return (gpu::lane_id() & 1) + (gpu::lane_id() >> 1 & 6); }

  LANEWISE_DEVICE static int row(int i) { return first_row() + 4 * i; }
};

// left x transposed right. A lane has every eighth column.
struct PanelDots : PanelSums {
  // `channels` may be less than the panel's.
  LANEWISE_DEVICE void add(Panel left, Panel right, int channels) {
    const int own_row = gpu::opaque(first_row()), own_column = gpu::opaque(first_column());
    LANEWISE_NO_UNROLL
    for (int first = 0; first < channels / 4; first += 2) {
      LANEWISE_UNROLL
      for (int vector = 0; vector < 2; ++vector) {
        F32x4 lhs[kRows];
        LANEWISE_UNROLL
        for (int i = 0; i < kRows; ++i) lhs[i] = left.at(own_row, 4 * i, first, vector);
        LANEWISE_UNROLL
        for (int j = 0; j < kColumns; ++j) {
          const F32x4 rhs = right.at(own_column, 8 * j, first, vector);
          LANEWISE_UNROLL
          for (int k = 0; k < 4 * kRows; ++k)
            values[k % kRows][j] =
                fmaf(lhs[k % kRows].values[k / kRows], rhs.values[k / kRows], values[k % kRows][j]);
        }
        gpu::limit_lookahead();
      }
    }
  }

  LANEWISE_DEVICE void store(Panel to) const {
    const int own_row = gpu::opaque(first_row()), own_column = gpu::opaque(first_column());
    LANEWISE_UNROLL
    for (int i = 0; i < kRows * kColumns; ++i) {
      to.at(own_row, i / kColumns * 4, own_column / 4, i % kColumns * 2).values[own_column % 4] =
          values[i / kColumns][i % kColumns];
    }
  }
};

// left x right. A lane has every eighth vector of four columns.
struct PanelProduct : PanelSums {
  static constexpr int kVectors = kColumns / 4;

  // Multiplies row i by keep[i], and adds the product. That is summed apart, so that the rounding errors of a
  // long sequence grow with its steps, not with its tokens.
  LANEWISE_DEVICE void add(Panel left, Panel right, const float (&keep)[kRows]) {
    const int own_row = gpu::opaque(first_row()), own_vector = gpu::opaque(first_column());
    float sums[kRows][kColumns] = {};
    LANEWISE_NO_UNROLL
    for (int first = 0; first < kF32Panel; first += 8) {
      LANEWISE_UNROLL
      for (int vector = 0; vector < 2; ++vector) {
        F32x4 lhs[kRows];
        LANEWISE_UNROLL
        for (int i = 0; i < kRows; ++i) lhs[i] = left.at(own_row, 4 * i, first / 4, vector);
        LANEWISE_UNROLL
        for (int j = 0; j < 4 * kVectors; ++j) {
          const int k = j / kVectors, v = j % kVectors;
          const F32x4 rhs = right.at(first, 4 * vector + k, own_vector, 8 * v);
          LANEWISE_UNROLL
          for (int i = 0; i < 4 * kRows; ++i)
            sums[i / 4][4 * v + i % 4] =
                fmaf(lhs[i / 4].values[k], rhs.values[i % 4], sums[i / 4][4 * v + i % 4]);
        }
        gpu::limit_lookahead();
      }
    }
    LANEWISE_UNROLL
    for (int i = 0; i < kRows; ++i) {
      LANEWISE_UNROLL
      for (int j = 0; j < kColumns; ++j) values[i][j] = fmaf(values[i][j], keep[i], sums[i][j]);
    }
  }

  LANEWISE_DEVICE void store(Panel to) const {
    LANEWISE_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i) {
      const float* own = values[i / kVectors] + i % kVectors * 4;
      to.at(first_row(), i / kVectors * 4, first_column(),
            i % kVectors * 8) = {{own[0], own[1], own[2], own[3]}};
    }
  }
};

}  // namespace lanewise::attention
