// Loads a warp's slices of the GEMV kernel from global memory into registers.
#pragma once

#include "linear/gpu/projection.cuh"
#include "linear/gpu/slice.cuh"

namespace lanewise::linear_gpu {

using namespace gpu;

constexpr int kSlicePairs = kSliceRows / 2;

// A second slice in flight hides more latency, where there are registers for it.
template <class Format>
constexpr int kSlicesInFlight = kIsPacked<Format> ? 2 : 1;
template <class Codes>
constexpr int kSlicesInFlight<Planar<Codes>> =
    kVendor == Vendor::kNvidia && std::is_same_v<Codes, planar::E2m1> ? 2 : 1;

// Where the scale for one of a row's vectors lies among the row's scales, in bytes.
template <class Format>
LANEWISE_DEVICE int scale_offset(int vector) {
  if constexpr (kIsPacked<Format> && !kIsPlanar<Format>) {
    constexpr int kBlockVectors = Format::kBlockSize / kVectorWeights<Format>;
    return vector / kBlockVectors * Format::kScaleBytes;
  } else {
    return 0;
  }
}

struct Segment {
  Group group;
  int first_tile, tiles;
};

// Points a lane at the same row of each tile of a segment in turn. Rows are in the epilogue's pair order.
template <class Format>
struct RowCursor {
  const uint8_t* data;
  const uint8_t* scales;

  RowCursor() = default;

  LANEWISE_DEVICE RowCursor(const Projection& projection, Segment segment, int row, int vector) {
    const Weights& weights = projection.weights;
    const uint32_t stored_row = projection.stored_index(segment.first_tile * kSlicePairs + row / 2, row % 2),
                   expert = segment.group.expert;
    data = weights.data + expert * weights.expert_stride + stored_row * weights.row_stride +
           vector * kVectorBytes;
    scales = weights.scales + expert * weights.scale_expert_stride + stored_row * weights.scale_row_stride +
             scale_offset<Format>(vector);
  }

  LANEWISE_DEVICE void advance(const Projection& projection) {
    const int rows = projection.stored_index(kSlicePairs, 0);
    data += rows * projection.weights.row_stride;
    scales += rows * projection.weights.scale_row_stride;
  }
};

LANEWISE_DEVICE int rows_of(const Projection& projection, Segment segment) {
  return lesser(projection.size_n - segment.first_tile * kSliceRows, segment.tiles * kSliceRows);
}

// A warp's slices of a segment's weights, in order.
template <class Slice, class Format>
class SliceReader {
 public:
  LANEWISE_DEVICE SliceReader(const Projection& projection, Segment segment, int first_k)
      : projection_(projection), rows_left_(rows_of(projection, segment) - Slice::row(0)) {
    const int vector = first_k / kVectorWeights<Format> + Slice::vector(0);
    vectors_left_ = projection.size_k / kVectorWeights<Format> - vector;
    LANEWISE_UNROLL
    for (int r = 0; r < Slice::kRows; ++r) rows_[r] = {projection, segment, Slice::row(r), vector};
  }

  // Vectors past K are not loaded, and stay zero. Nor are rows past N, whose sums are dropped.
  LANEWISE_DEVICE void read(Slice& slice) {
    LANEWISE_UNROLL
    for (int r = 0; r < Slice::kRows; ++r) {
      LANEWISE_UNROLL
      for (int p = 0; p < Slice::kVectors; ++p) {
        const int step = p * Slice::kVectorStep;
        if (r >= rows_left_ || step >= vectors_left_) continue;
        slice.vectors[r][p] = load_evicting(rows_[r].data + step * kVectorBytes);
        if constexpr (kIsPacked<Format>)
          slice.scales[r * Slice::kVectors + p] =
              Format::load_scale(rows_[r].scales + scale_offset<Format>(step));
      }
      rows_[r].advance(projection_);
    }
    rows_left_ -= kSliceRows;
  }

  // Prefetches a warp's first slices into L2. Odd rows lie the gaps further on.
  LANEWISE_DEVICE static void prefetch_first(const Projection& projection, Segment segment, int first_k,
                                             int64_t data_gap = 0, int64_t scale_gap = 0) {
    // The lanes that share a row have one or two cache lines each.
    constexpr int kRowLanes = kLanes / (kSlicesInFlight<Format> * kSliceRows), kLineBytes = 128;
    constexpr int kLaneBytes = kSliceK / kRowLanes * Format::kBits / 8;
    const int row = lane_id() / kRowLanes, k = first_k + lane_id() % kRowLanes * kSliceK / kRowLanes;
    if (k >= projection.size_k || row >= rows_of(projection, segment)) return;
    const RowCursor<Format> cursor(projection, segment, row, k / kVectorWeights<Format>);
    prefetch(cursor.data + row % 2 * data_gap);
    if (kLaneBytes > kLineBytes) prefetch(cursor.data + row % 2 * data_gap + kLineBytes);
    if (kIsPacked<Format> && warp_id() % 4 == 0) prefetch(cursor.scales + row % 2 * scale_gap);
  }

  LANEWISE_DEVICE void shift_odd_rows(int64_t data_bytes, int64_t scale_bytes) {
    LANEWISE_UNROLL
    for (int r = 0; r < Slice::kRows; ++r) {
      rows_[r].data += Slice::row(r) % 2 * data_bytes;
      rows_[r].scales += Slice::row(r) % 2 * scale_bytes;
    }
  }

 private:
  const Projection& projection_;
  RowCursor<Format> rows_[Slice::kRows];
  int rows_left_, vectors_left_;
};

}  // namespace lanewise::linear_gpu
