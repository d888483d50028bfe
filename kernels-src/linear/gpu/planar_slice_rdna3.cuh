// A slice of planar weights times up to 8 inputs, on dot2. A lane holds whole units, so it multiplies their
// codes as they are, and applies the scales and the offset to its f32 sums.
#pragma once

#include "formats/dense/gpu.cuh"
#include "linear/gpu/slice_rdna3.cuh"

namespace lanewise::gpu {

template <class Codes>
inline constexpr bool kIsE2m1 = std::is_same_v<Codes, planar::E2m1>;

template <class T, class Codes>
using PlanarDots =
    SliceDots<T, PlanarSlice<8>, std::conditional_t<kIsE2m1<Codes>, E2m1Order, DenseSliceDecoder>>;

template <class T, class Codes>
class SliceProduct<T, Planar<Codes>> : public PlanarDots<T, Codes> {
 public:
  using Slice = PlanarSlice<8>;

  template <class Address, class... Source>
  LANEWISE_DEVICE void load_inputs(Address address, int count, const Source&... source) {
    PlanarDots<T, Codes>::load_inputs(address, count, source...);
    if constexpr (Codes::kHasOffset) {
      const uint32_t one = pack_exact<T>(1.0f, 1.0f);
      const Vector16 eight{{one, one, one, one}}, ones[4] = {eight, eight, eight, eight};
      LANEWISE_UNROLL
      for (int input = 0; input < kSliceInputs; ++input) {
        if (input < count) unit_sums_[input] = this->dot(ones, input);
      }
    }
  }

  LANEWISE_DEVICE void multiply(Slice slice, float* sums, int count) const {
    transpose<Codes::kLowWords, &planar::Unit::low>(slice);
    transpose<Codes::kHighWords, &planar::Unit::high>(slice);
    planar::Factors factors[Slice::kRows];
    planar::with_format<Codes>(slice.format, [&](auto format) {
      LANEWISE_UNROLL
      for (int r = 0; r < Slice::kRows; ++r) {
        planar::Factors& own = factors[r] = format.factors(slice.units[r][0], slice.group(0));
        own.offset = fmaf(-own.zero, own.scales[0], own.offset);
      }
    });
    LANEWISE_UNROLL
    for (int r = 0; r < Slice::kRows; ++r) {
      limit_lookahead();
      Vector16 weights[4];
      widen(slice.units[r][0], weights);
      const planar::Factors& own = factors[r];
      this->write_row(r, sums, count, [&](int input) {
        if constexpr (Codes::kScales == 2) {
          return fmaf(this->template dot<0, 2>(weights, input), own.scales[0],
                      this->template dot<2, 4>(weights, input) * own.scales[1]);
        } else {
          const float sum = this->dot(weights, input) * own.scales[0];
          return Codes::kHasOffset ? fmaf(unit_sums_[input], own.offset, sum) : sum;
        }
      });
    }
  }

 private:
  // Where there is an offset, it takes in the zero too, which spares a subtraction for each weight.
  LANEWISE_DEVICE static void widen(const planar::Unit& unit, Vector16 (&weights)[4]) {
    if constexpr (kIsE2m1<Codes>) {
      MagnitudeTable<T>(2.0f).decode_block(unit.low, weights);
    } else {
      const planar::UnitBytes bytes = bytes_of<Codes>(unit);
      LANEWISE_UNROLL
      for (int i = 0; i < 16; ++i)
        weights[i / 4].word[i % 4] =
            byte_pair_minus<T, Codes::kHasOffset ? 0 : Codes::kCentre>(bytes.words[i / 2], i % 2);
    }
  }

  // Gives each lane its own unit of each row, from a plane that its quad read by rows.
  template <int kWords, auto kPlane>
  LANEWISE_DEVICE static void transpose(Slice& slice) {
    if constexpr (kIsReadByQuads<kWords>) {
      LANEWISE_UNROLL
      for (int w = 0; w < kWords; ++w) {
        const auto word = [&](int r) -> uint32_t& { return (slice.units[r][0].*kPlane)[w]; };
        exchange<1>(word(0), word(1));
        exchange<1>(word(2), word(3));
        exchange<2>(word(0), word(2));
        exchange<2>(word(1), word(3));
      }
    }
  }

  // Swaps the lower lane's `second` with the upper lane's `first`.
  template <int kMask>
  LANEWISE_DEVICE static void exchange(uint32_t& first, uint32_t& second) {
    const bool is_upper = lane_id() & kMask;
    const uint32_t theirs = shuffle_xor<kMask>(is_upper ? first : second);
    first = is_upper ? theirs : first;
    second = is_upper ? second : theirs;
  }

  float unit_sums_[kSliceInputs];
};

}  // namespace lanewise::gpu
