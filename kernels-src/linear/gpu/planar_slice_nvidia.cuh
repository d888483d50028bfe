// A slice of planar weights times up to 8 inputs, on mma.sync.
//
// A code times its scale does not fit 16 bits. So the codes are multiplied as they are, and each unit's sums
// are scaled in f32. An mma sums over the four lanes of a quad, which must then hold parts of the same unit:
//
//                   as loaded                         transposed
//       lane t=0   | unit 0: w0 w1 w2 w3 |       | w0 of units 0 1 2 3 |
//            t=1   | unit 1: w0 w1 w2 w3 |  -->  | w1 of units 0 1 2 3 |     w is a word: four weights of
//            t=2   | unit 2: w0 w1 w2 w3 |       | w2 of units 0 1 2 3 |     each half of its unit
//            t=3   | unit 3: w0 w1 w2 w3 |       | w3 of units 0 1 2 3 |
#pragma once

#include "linear/choose.h"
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

template <class T, class Codes>
class SliceProduct<T, Planar<Codes>> : SliceMma<T> {
 public:
  using Slice = PlanarSlice<4>;

  // inputs_[u] is inputs 4t to 4t + 3 of each half of unit u.
  template <class... Source>
  LANEWISE_DEVICE void load_inputs(const Source&... source) {
    const auto fetch = [](auto offset, int unit) {
      const auto four = [&](int half) {
        return *shared_at<uint2>(offset(4 * unit + 2 * half + lane_id() % 4 / 2) + lane_id() % 2 * 8);
      };
      return Vector16{{four(0).x, four(0).y, four(1).x, four(1).y}};
    };
    this->stage_inputs([](uint32_t input, uint32_t) { return input % 4 * 2; }, fetch, source...);
    if constexpr (Codes::kHasOffset) sum_inputs();
  }

  LANEWISE_DEVICE void multiply(const Slice& slice, float* sums, int count) const {
    planar::Factors factors[2][2];
    slice.template find_factors<Codes>(factors);
    float totals[4] = {};
    if constexpr (Codes::kHasOffset) {
      float offsets[2][2];
      LANEWISE_UNROLL
      for (int i = 0; i < 4; ++i) {
        const planar::Factors& own = factors[i / 2][i % 2];
        offsets[i / 2][i % 2] = fmaf(Codes::kCentre - own.zero, own.scales[0], own.offset);
      }
      multiply_add_f32(totals, offsets, unit_sums_);
    }
    LANEWISE_UNROLL
    for (int p = 0; p < 2; ++p) {
      const planar::UnitBytes rows[2] = {transposed_bytes(slice.units[0][p]),
                                         transposed_bytes(slice.units[1][p])};
      LANEWISE_UNROLL
      for (int i = 0; i < 4 * Codes::kScales; ++i) {
        const int lane = i / Codes::kScales, group = i % Codes::kScales;
        float dots[4] = {};
        LANEWISE_UNROLL
        for (int half = group; half < group + 2 / Codes::kScales; ++half) {
          FragmentA weights;
          LANEWISE_UNROLL
          for (int j = 0; j < 4; ++j)
            weights.pairs[j] = byte_pair_minus<T, Codes::kCentre>(rows[j % 2].words[4 * half + lane], j / 2);
          const Vector16& inputs = this->inputs_[4 * p + lane];
          mma_16x8<T>(dots, weights, inputs.word[2 * half], inputs.word[2 * half + 1]);
        }
        LANEWISE_UNROLL
        for (int r = 0; r < 2; ++r) {
          const float scale = __shfl_sync(kAllLanes, factors[r][p].scales[group], lane, 4);
          totals[2 * r] = fmaf(dots[2 * r], scale, totals[2 * r]);
          totals[2 * r + 1] = fmaf(dots[2 * r + 1], scale, totals[2 * r + 1]);
        }
      }
    }
    this->write(totals, sums, count);
  }

 private:
  // One store and one ldmatrix. The rotation by 2t keeps both free of bank conflicts.
  LANEWISE_DEVICE static void transpose(uint32_t (&words)[4]) {
    const auto place = [](uint32_t g, uint32_t t) {
      return warp_id() * linear_gpu::gemv_warp_bytes(kVendor) + linear_gpu::gemv_sum_bytes(kVendor) +
             (8 * t + (g + 2 * t) % 8) * kVectorBytes;
    };
    *shared_at<Vector16>(place(lane_id() / 4, lane_id() % 4)) = bit_cast<Vector16>(words);
    sync_warp();
    ldmatrix_x4<false>(words, place(lane_id() % 8, lane_id() / 8));
    sync_warp();
  }

  LANEWISE_DEVICE static planar::UnitBytes transposed_bytes(planar::Unit unit) {
    // A word of nibbles unpacks on its own, so it can travel packed.
    if constexpr (Codes::kHighWords == 0) transpose(unit.low);
    planar::UnitBytes bytes = bytes_of<Codes>(unit);
    if constexpr (Codes::kHighWords > 0) {
      LANEWISE_UNROLL
      for (int half = 0; half < 2; ++half)
        transpose(reinterpret_cast<uint32_t (&)[4]>(bytes.words[4 * half]));
    }
    return bytes;
  }

  // With the inputs as A, column n of B picks unit n / 2 + n % 2 * 4, so that lane t gets units t and t + 4.
  LANEWISE_DEVICE void sum_inputs() {
    const int column = lane_id() / 4;
    float sums[2][4] = {};
    LANEWISE_UNROLL
    for (int unit = 0; unit < 8; ++unit) {
      const uint32_t (&x)[4] = this->inputs_[unit].word;
      const uint32_t ones = column == unit % 4 * 2 + unit / 4 ? pack<T>(1.0f, 1.0f) : 0;
      mma_16x8<T>(sums[unit / 4], {{x[0], x[2], x[1], x[3]}}, ones, ones);
    }
    LANEWISE_UNROLL
    for (int p = 0; p < 2; ++p) unit_sums_[p] = sums[p][p] + sums[p][p + 2];
  }

  float unit_sums_[2];  // Of the lane's input, over units t and t + 4.
};

// An E2M1 code times its e4m3 scale is exact in 16 bits, so NVFP4 needs no transposing.
template <class T>
class SliceProduct<T, Planar<planar::E2m1>> : SliceMma<T> {
 public:
  using Slice = PlanarSlice<4>;

  template <class... Source>
  LANEWISE_DEVICE void load_inputs(const Source&... source) {
    this->template stage_vectors<Slice, E2m1Order>(source...);
  }

  LANEWISE_DEVICE void multiply(const Slice& slice, float* sums, int count) const {
    float totals[4] = {};
    this->accumulate(totals, [&](int row, int i) {
      const planar::Unit& unit = slice.units[row][i / 4];
      const uint32_t scale = __byte_perm(folded_scales(unit.half), 0, i % 4 < 2 ? 0x1010 : 0x3232);
      return scale_pairs<T>(spread_codes<T>(unit.low[i % 4]), scale);
    });
    LANEWISE_UNROLL
    for (int r = 0; r < 2; ++r) {
      // Only the quad's first unit is sure to exist.
      const float factor = bit_cast<float>(__shfl_sync(kAllLanes, slice.units[r][0].word, 0, 4)) * kUnfold;
      totals[2 * r] *= factor;
      totals[2 * r + 1] *= factor;
    }
    this->write(totals, sums, count);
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
