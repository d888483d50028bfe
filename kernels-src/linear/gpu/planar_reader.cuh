// Loads a warp's slices of planar weights. Loading half a slice earlier gains nothing: decoding is the limit.
// Past K the inputs are zeros, so a lane there reads the last unit.
#pragma once

#include "linear/gpu/slice_reader.cuh"

namespace lanewise::linear_gpu {

template <class Slice, class Codes>
class SliceReader<Slice, Planar<Codes>> {
  using Cursor = RowCursor<Planar<Codes>>;

 public:
  LANEWISE_DEVICE SliceReader(const Projection& projection, Segment segment, int first_k)
      : projection_(projection), rows_left_(rows_of(projection, segment) - Slice::row(0)) {
    const planar::Layout& layout = projection.weights.planar;
    LANEWISE_UNROLL
    for (int p = 0; p < Slice::kVectors; ++p) {
      // Without `opaque`, each load works its offset out again.
      indices_[p] = opaque(lesser(first_k / planar::kUnitWeights + Slice::vector(p), layout.units - 1));
      scale_places_[p] = {layout, indices_[p]};
      scale_places_[p].word = opaque(scale_places_[p].word);
      scale_places_[p].half = opaque(scale_places_[p].half);
    }
    first_row_ = {projection, segment, opaque(Slice::row(0)), 0};  // Not to be kept from pass to pass.
    odd_data_gap_ = projection.stored_index(0, 1) * projection.weights.row_stride;
    odd_scale_gap_ = projection.stored_index(0, 1) * projection.weights.scale_row_stride;
  }

  LANEWISE_DEVICE void read(Slice& slice) {
    const planar::Layout& layout = projection_.weights.planar;
    slice.format = layout.format;
    slice.group_shift = layout.group_shift;
    LANEWISE_UNROLL
    for (int p = 0; p < Slice::kVectors; ++p) slice.indices[p] = indices_[p];
    LANEWISE_UNROLL
    for (int r = 0; r < Slice::kRows; ++r) {
      if (r >= rows_left_) continue;
      LANEWISE_UNROLL
      for (int p = 0; p < Slice::kVectors; ++p) {
        planar::Unit& unit = slice.units[r][p];
        load_own<Codes::kLowWords>(unit.low, r, 0, indices_[p]);
        load_own<Codes::kHighWords>(unit.high, r, layout.high_start, indices_[p]);
        load_scales<Codes>(unit, layout, row(r).scales, scale_places_[p]);
      }
    }
    load_for_quad<Codes::kLowWords, &planar::Unit::low>(slice, 0);
    load_for_quad<Codes::kHighWords, &planar::Unit::high>(slice, layout.high_start);
    first_row_.advance(projection_);
    first_row_.data = opaque(first_row_.data);  // Or each row gets registers of its own again.
    first_row_.scales = opaque(first_row_.scales);
    rows_left_ -= kSliceRows;
  }

  // A lane takes one row of the first two slices.
  LANEWISE_DEVICE static void prefetch_first(const Projection& projection, Segment segment, int first_k,
                                             int64_t data_gap = 0, int64_t scale_gap = 0) {
    const planar::Layout& layout = projection.weights.planar;
    const uint32_t index = first_k / planar::kUnitWeights;
    if (index >= layout.units || lane_id() >= rows_of(projection, segment)) return;
    const Cursor cursor(projection, segment, lane_id(), 0);
    const uint8_t *codes = cursor.data + lane_id() % 2 * data_gap,
                  *scales = cursor.scales + lane_id() % 2 * scale_gap;
    prefetch(codes + 4 * Codes::kLowWords * index);
    if (Codes::kHighWords > 0) prefetch(codes + (layout.high_start + 4 * Codes::kHighWords * index));
    if (layout.word_shift >= 0) prefetch(scales + 4 * (index >> layout.word_shift));
    if (layout.half_shift >= 0) prefetch(scales + (layout.halves_start + 2 * (index >> layout.half_shift)));
  }

  LANEWISE_DEVICE void shift_odd_rows(int64_t data_bytes, int64_t scale_bytes) {
    odd_data_gap_ += data_bytes;
    odd_scale_gap_ += scale_bytes;
  }

 private:
  // The lane's row r. Its distance from the first is the same for all lanes, and so takes no vector register.
  LANEWISE_DEVICE Cursor row(int r) const {
    const int pair = r / 2 ? projection_.stored_index(1, 0) : 0;
    Cursor cursor = first_row_;
    cursor.data += pair * projection_.weights.row_stride + (r % 2 ? odd_data_gap_ : 0);
    cursor.scales += pair * projection_.weights.scale_row_stride + (r % 2 ? odd_scale_gap_ : 0);
    return cursor;
  }

  template <int kWords>
  LANEWISE_DEVICE void load_own(uint32_t (&words)[4], int r, uint32_t start, uint32_t index) const {
    if constexpr (!kIsReadByQuads<kWords>)
      load_plane<kWords, true>(words, row(r).data + (start + 4 * kWords * index));
  }

  // Lane q of a quad reads all four lanes' units of row q. They are left where its own four rows' belong.
  template <int kWords, auto kPlane>
  LANEWISE_DEVICE void load_for_quad(Slice& slice, uint32_t start) const {
    if constexpr (kIsReadByQuads<kWords>) {
      const uint32_t index = indices_[0] & ~3u;
      if (lane_id() % 4 >= rows_left_) return;
      LANEWISE_UNROLL
      for (int v = 0; v < kWords; ++v) {
        const Vector16 vector =
            load_evicting(row(opaque(lane_id()) % 4u).data + (start + 4 * kWords * index) + v * kVectorBytes);
        LANEWISE_UNROLL
        for (int i = 4 * v; i < 4 * v + 4; ++i)
          (slice.units[i / kWords][0].*kPlane)[i % kWords] = vector.word[i % 4];
      }
    }
  }

  const Projection& projection_;
  Cursor first_row_;
  int64_t odd_data_gap_, odd_scale_gap_;
  int rows_left_;
  uint32_t indices_[Slice::kVectors];
  ScalePlace scale_places_[Slice::kVectors];
};

}  // namespace lanewise::linear_gpu
