// Decodes MXFP4 to mma fragments on NVIDIA. formats/gpu.cuh has the contract. As in arch/nvidia/tiles.cuh, g
// is lane / 4 and t is lane % 4.
#pragma once

#include "formats/e2m1_nvidia.cuh"
#include "formats/gpu.cuh"
#include "formats/mxfp4/scale_bands.cuh"

namespace lanewise::gpu {

// A pair of 2^126 in bf16, or of 2^14 in f16.
template <class T>
inline constexpr uint32_t kUndoSpread = kIsBF16<T> ? 0x7E807E80u : 0x74007400u;

// Up to this scale byte, scale * 2^126 is a finite bf16, so one multiply both undoes the spread and scales.
inline constexpr uint32_t kMaxFoldedScale = 128;

// That factor for each of two scale bytes, as a bf16 pair.
LANEWISE_DEVICE uint32_t fold_scales(uint32_t low, uint32_t high) {
  return low * 0x80u + high * 0x800000u + 0x3F003F00u;
}

// Pair j holds codes j and j + 4, times the two halves of `factors`.
template <class T>
LANEWISE_DEVICE Vector16 decode_codes(uint32_t codes, uint32_t factors) {
  return scale_pairs<T>(scale_pairs<T>(spread_codes<T>(codes), kUndoSpread<T>), factors);
}

// A lane has two blocks in each of its two rows.
template <class T>
struct Mxfp4SliceDecoder : E2m1Order {
  template <class Slice, class Rescale, class Use>
  LANEWISE_DEVICE static void decode(const Slice& slice, Rescale rescale, Use use) {
    if (kIsBF16<T> && !any_lane(largest(slice.scales) > kMaxFoldedScale)) {
      use([&](int row, int i) {
        const uint32_t scale = slice.scales[2 * row + i / 4];
        return scale_pairs<T>(spread_codes<T>(slice.vectors[row][i / 4].word[i % 4]),
                              fold_scales(scale, scale));
      });
    } else {
      Mxfp4ScaleBands<T>::for_each(slice.scales, rescale, [&](const float (&factors)[4]) {
        use([&](int row, int i) {
          const float factor = factors[2 * row + i / 4];
          // Without `opaque`, the spread codes are hoisted out of the loop over bands, and spill.
          return decode_codes<T>(opaque(slice.vectors[row][i / 4].word[i % 4]), pack<T>(factor, factor));
        });
      });
      rescale(Mxfp4ScaleBands<T>::kUnit);
    }
  }

 private:
  LANEWISE_DEVICE static uint32_t largest(const uint32_t (&scales)[4]) {
    return greater(greater(scales[0], scales[1]), greater(scales[2], scales[3]));
  }
};

// Lane t decodes word t of a block, and its pair j goes where the fragment expects word t of vector j.
// vector() permutes a block of 32 inputs in the same way.
struct Mxfp4InputOrder {
  LANEWISE_DEVICE static int source(uint32_t place) {
    const uint32_t j = place / 8 % 4, t = place / 2 % 4;
    return place / 32 * 32 + 8 * t + j + 4 * (place % 2);
  }

  LANEWISE_DEVICE static Vector16 vector(const uint32_t* block, int j) {
    Vector16 vector;
    LANEWISE_UNROLL
    for (int t = 0; t < 4; ++t)
      vector.word[t] = __byte_perm(block[4 * t + j / 2], block[4 * t + 2 + j / 2], j % 2 ? 0x7632 : 0x5410);
    return vector;
  }
};

// For weights whose codes run along K. The inputs must be in Mxfp4InputOrder.
template <class T, int kTileK, bool kFeedsWgmma>
class Mxfp4KMajorDecoder {
 public:
  static constexpr int kScales = kTileK / 32;

  // A lane's scales 2i and 2i + 1 are for rows g and g + 8 of fragment t % 2, in block 2i + t / 2.
  LANEWISE_DEVICE static int scale_row(int i) { return lane_id() % 2 * 16 + i % 2 * 8 + lane_id() / 4; }
  LANEWISE_DEVICE static int scale_block(int i) { return i / 2 * 2 + lane_id() % 4 / 2; }

  // Loads the whole stage's codes at once, since too few warps are resident to hide each load's latency.
  template <class Tile>
  LANEWISE_DEVICE Mxfp4KMajorDecoder(Tile codes, int warp, const uint32_t (&scales)[kScales],
                                     const float (&factors)[kScales]) {
    uint32_t largest = 0, held[kScales / 2];
    LANEWISE_UNROLL
    for (int block = 0; block < kScales; ++block) {
      ldmatrix_x4<false>(codes_[block],
                         codes.offset(codes.place(32 * warp + lane_id(), 0), codes.place(0, block)));
      largest = greater(largest, scales[block]);
    }
    // The folded and the general decode each have their own copy of the multiplies. A wgmma's four warps must
    // execute the same copy, so they vote together.
    const bool is_large = largest > kMaxFoldedScale;
    is_folded_ = kIsBF16<T> && !(kFeedsWgmma ? any_in_warpgroup(is_large, warp / 4) : any_lane(is_large));
    LANEWISE_UNROLL
    for (int i = 0; i < kScales / 2; ++i) {
      held[i] = is_folded_ ? fold_scales(scales[2 * i], scales[2 * i + 1])
                           : pack<T>(factors[2 * i], factors[2 * i + 1]);
    }
    LANEWISE_UNROLL
    for (int i = 0; i < 2 * kScales; ++i)
      factors_[i / 2][i % 2] = __shfl_sync(kAllLanes, held[i / 4], i % 4, 4);
  }

  // Branches once for the whole stage, so that the compiler can interleave decoding and multiplying.
  template <class Use>
  LANEWISE_DEVICE void decode(Use use) const {
    is_folded_ ? decode_as<true>(use) : decode_as<false>(use);
  }

 private:
  template <bool kIsFolded, class Use>
  LANEWISE_DEVICE void decode_as(Use use) const {
    LANEWISE_UNROLL
    for (int block = 0; block < kScales; ++block) {
      FragmentA fragments[2][2];
      LANEWISE_UNROLL
      for (int row = 0; row < 4; ++row) {  // g, g + 8, g + 16 and g + 24.
        const uint32_t codes = codes_[block][row], factor = twice(factors_[block][row / 2], row % 2);
        const Vector16 pairs =
            kIsFolded ? scale_pairs<T>(spread_codes<T>(codes), factor) : decode_codes<T>(codes, factor);
        LANEWISE_UNROLL
        for (int j = 0; j < 4; ++j) fragments[j / 2][row / 2].pairs[j % 2 * 2 + row % 2] = pairs.word[j];
      }
      use(fragments, 32 * block);
    }
  }

  uint32_t codes_[kScales][4], factors_[kScales][2];
  bool is_folded_;
};

// For weights whose codes run along N. The warp's 32 outputs are one block of each stored row.
template <class T, int kTileK>
class Mxfp4NMajorDecoder {
 public:
  static_assert(kTileK == 2 * kLanes);
  static constexpr int kScales = 2;

  LANEWISE_DEVICE static int scale_row(int i) { return 2 * lane_id() + i; }
  // Which of the block's 32 codes ends up in this row of fragment `tile`.
  LANEWISE_DEVICE static int code_of(int tile, int row) { return row % 8 * 4 + 2 * tile + row / 8; }

  template <class Tile>
  LANEWISE_DEVICE Mxfp4NMajorDecoder(Tile codes, int warp, const uint32_t (&)[kScales],
                                     const float (&factors)[kScales])
      : factors_(pack<T>(factors[0], factors[1])) {
    LANEWISE_UNROLL
    for (int i = 0; i < 2; ++i)
      ldmatrix_x4<true>(codes_[i], codes.offset(codes.place(lane_id(), warp), codes.place(32 * i, 0)));
  }

  template <class Use>
  LANEWISE_DEVICE void decode(Use use) const {
    LANEWISE_UNROLL
    for (int half = 0; half < 2; ++half) {
      FragmentA fragments[2][2];
      LANEWISE_UNROLL
      for (int q = 0; q < 4; ++q) {
        const Vector16 pairs =
            decode_codes<T>(codes_[half][q], shuffle(factors_, 16 * half + 4 * q + lane_id() % 4));
        LANEWISE_UNROLL
        for (int j = 0; j < 4; ++j) fragments[q / 2][j / 2].pairs[q % 2 * 2 + j % 2] = pairs.word[j];
      }
      use(fragments, 32 * half);
    }
  }

 private:
  uint32_t codes_[2][4];  // Codes 4g to 4g + 3 of stored rows 2t and 2t + 1, out of each eight.
  uint32_t factors_;
};

}  // namespace lanewise::gpu
