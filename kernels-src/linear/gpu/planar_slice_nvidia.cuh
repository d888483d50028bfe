// A slice of planar weights times up to 8 inputs, on mma.sync.
//
// An mma sums over the four lanes of a quad, which hold different units. So each lane scales its own codes,
// in 16 bits, with one rounding. (Transposing the codes, to scale f32 sums instead, makes shared memory the
// limit.) Offsets are not rounded: they multiply the sums of each unit's inputs, in a product of their own.
#pragma once

#include "formats/code_pairs_nvidia.cuh"
#include "linear/gpu/slice_nvidia.cuh"

namespace lanewise::gpu {

// D += A B for 8 of K, in f32. A lane holds columns t and t + 4 of A's two rows, and those rows of B's
// column. The tensor core keeps 11 bits of each value, so the products of what it drops are added too.
LANEWISE_DEVICE void multiply_add_f32(float (&sums)[4], const float (&a)[2][2], const float (&b)[2]) {
  const auto part = [](float value, bool is_rest) {
    return bit_cast<uint32_t>(is_rest ? value - bit_cast<float>(bit_cast<uint32_t>(value) & 0xFFFFE000u)
                                      : value);
  };
  LANEWISE_UNROLL
  for (int i = 0; i < 3; ++i) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(part(a[0][0], i == 0)), "r"(part(a[1][0], i == 0)), "r"(part(a[0][1], i == 0)),
          "r"(part(a[1][1], i == 0)), "r"(part(b[0], i == 1)), "r"(part(b[1], i == 1)));
  }
}

// A lane's four totals are two of its first row, then two of its second.
LANEWISE_DEVICE void add_by_row(float (&totals)[4], const float (&sums)[4], float first, float second) {
  LANEWISE_UNROLL
  for (int i = 0; i < 4; ++i) totals[i] = fmaf(sums[i], i < 2 ? first : second, totals[i]);
}

template <class T, class Codes>
class SliceProduct<T, Planar<Codes>> : public InputFragments<T, PlanarSlice<4>, CodePairs<Codes>> {
  using Pairs = CodePairs<Codes>;

 public:
  using Slice = PlanarSlice<4>;

  template <class Address, class... Rest>
  LANEWISE_DEVICE void load_inputs(Address address, int count, int size_k, const Rest&... rest) {
    InputFragments<T, Slice, Pairs>::load_inputs(address, count, size_k, rest...);
    has_second_half_ = size_k > kSliceK / 2;
    if constexpr (Codes::kHasOffset) sum_inputs();
  }

  LANEWISE_DEVICE void multiply(const Slice& slice, float* sums, int count) const {
    float totals[4] = {};
    planar::Factors factors[2][2];
    bool is_done = false;
    planar::with_format<Codes>(slice.format, [&](auto format) {
      using Format = decltype(format);
      float offsets[2][2];
      LANEWISE_UNROLL
      for (int i = 0; i < 4; ++i) {
        planar::Factors& own = factors[i / 2][i % 2] =
            Format::factors(slice.units[i / 2][i % 2], slice.group(i % 2));
        // Centred codes are smaller, and so is their rounding.
        offsets[i / 2][i % 2] = fmaf(Codes::kCentre - own.zero, own.scales[0], own.offset);
        if (Format::kHasOffset) own.zero = Codes::kCentre;
      }
      if constexpr (Format::kHasOffset) multiply_add_f32(totals, offsets, unit_sums_);
      if constexpr (Format::kHasSubscales) add_with_subscales<Format>(totals, slice);
      is_done = Format::kHasSubscales;
    });
    if (!is_done) add_with_scales(totals, slice, factors);
    write_totals(totals, sums, count);
  }

 private:
  // The branch also keeps ptxas from decoding both halves at once, for which the longer decoders lack the
  // registers.
  LANEWISE_DEVICE bool is_empty(int p) const { return p == 1 && !has_second_half_; }

  // A quad's units p share the factor of their block, which can then wait for the sums.
  template <class Format>
  LANEWISE_DEVICE void add_with_subscales(float (&totals)[4], const Slice& slice) const {
    LANEWISE_UNROLL
    for (int p = 0; p < 2; ++p) {
      if (Codes::kHasTable && is_empty(p)) break;
      const int group = slice.group(p);
      const planar::Unit units[2] = {slice.units[0][p], slice.units[1][p]};
      const Pairs pairs[2] = {Pairs(units[0]), Pairs(units[1])};
      float sums[4] = {};
      this->accumulate(sums, 4 * p, 4 * p + 4, [&](int r, int i) {
        const float subscale = Format::subscale(units[r], group, i % 4 / 2);
        return SubscaledPairs<T, Codes::kCentre>(subscale).times(pairs[r].eight(i % 4), Pairs::shift(i % 4));
      });
      constexpr float kUnit = SubscaledPairs<T, Codes::kCentre>::kUnit;
      add_by_row(totals, sums, Format::block_factor(units[0]) * kUnit,
                 Format::block_factor(units[1]) * kUnit);
    }
  }

  LANEWISE_DEVICE void add_with_scales(float (&totals)[4], const Slice& slice,
                                       const planar::Factors (&factors)[2][2]) const {
    LANEWISE_UNROLL
    for (int p = 0; p < 2; ++p) {
      if (is_empty(p)) break;
      const float units[2] = {unit_of(factors[0][p]), unit_of(factors[1][p])};
      const Pairs pairs[2] = {Pairs(slice.units[0][p]), Pairs(slice.units[1][p])};
      float sums[4] = {};
      this->accumulate(sums, 4 * p, 4 * p + 4, [&](int r, int i) {
        // For a power of two, this is the reciprocal.
        const float inverse = bit_cast<float>(0x7F000000u - bit_cast<uint32_t>(units[r]));
        const ScaledPairs<T> scaled(factors[r][p].zero, factors[r][p].scales[0] * inverse);
        return scaled.times(pairs[r].eight(i % 4), Pairs::shift(i % 4));
      });
      add_by_row(totals, sums, units[0] * ScaledPairs<T>::kUnit, units[1] * ScaledPairs<T>::kUnit);
    }
  }

  // The power of two that brings the largest of a quad's scales to the top of f16's range.
  LANEWISE_DEVICE static float unit_of(const planar::Factors& own) {
    if constexpr (kIsBF16<T>) return 1.0f;
    return bit_cast<float>((greater(reduce_lanes<4>(magnitude_bits(own.scales[0]), Max{}) >> 23, 15u) - 14)
                           << 23);
  }

  // With the inputs as A, column 2t + p of B picks lane t's unit p.
  LANEWISE_DEVICE void sum_inputs() {
    LANEWISE_UNROLL
    for (int p = 0; p < 2; ++p) {
      const uint32_t ones = lane_id() / 4 == lane_id() % 4 * 2 + p ? pack<T>(1.0f, 1.0f) : 0;
      float sums[4] = {};
      LANEWISE_UNROLL
      for (int i = 0; i < 4; ++i)
        mma_16x8<T>(sums, bit_cast<FragmentA>(this->inputs_[4 * p + i]), ones, ones);
      unit_sums_[p] = sums[p] + sums[p + 2];
    }
  }

  bool has_second_half_;
  float unit_sums_[2];  // Of the lane's input, over its two units.
};

// An E2M1 code times its e4m3 scale is exact in 16 bits, and the row's factor waits for the sums.
template <class T>
struct SliceProduct<T, Planar<planar::E2m1>> : InputFragments<T, PlanarSlice<4>, E2m1Order> {
  using Slice = PlanarSlice<4>;

  LANEWISE_DEVICE void multiply(const Slice& slice, float* sums, int count) const {
    float products[4] = {}, totals[4] = {};
    this->accumulate(products, 0, 8, [&](int r, int i) {
      const planar::Unit& unit = slice.units[r][i / 4];
      return scale_pairs<T>(spread_codes<T>(unit.low[i % 4]), twice(folded_scales(unit.half), i % 4 / 2));
    });
    add_by_row(totals, products, bit_cast<float>(slice.units[0][0].word) * kUnfold,
               bit_cast<float>(slice.units[1][0].word) * kUnfold);
    write_totals(totals, sums, count);
  }

 private:
  static constexpr float kUnfold = kIsBF16<T> ? 0x1p9f : 0x1p7f;

  // A unit's two scales, times what undoes spread_codes, and divided by kUnfold to stay finite.
  LANEWISE_DEVICE static uint32_t folded_scales(uint32_t bytes) {
    uint32_t extended;  // Each byte, with its sign copied above it.
    asm("prmt.b32 %0, %1, 0, 0x9180;" : "=r"(extended) : "r"(bytes));
    if constexpr (kIsBF16<T>) {
      const uint32_t scales = multiply_pairs<T>(extended << 4 & 0x87F087F0u, 0x7B807B80u);  // 2^120
      return multiply_pairs<T>(scales, 0x7A007A00u);                                        // 2^117
    } else {
      return multiply_pairs<T>(extended << 7 & 0xBF80BF80u, 0x78007800u);  // 2^15
    }
  }
};

}  // namespace lanewise::gpu
