// MXFP4 codes to mma operands on NVIDIA, from the checkpoint's own layout.
#pragma once

#include "arch/nvidia/tiles.cuh"

namespace lanewise::gpu {

// A code is a tiny float already. Its sign goes to the sign bit, and its three other bits straddle the
// bottom of the exponent, which gives its value times 2^-126 in bf16 or 2^-14 in f16, subnormals and all.
// Pair j holds codes j and j + 4.
template <class T>
LANEWISE_DEVICE Piece spread_codes(uint32_t codes) {
  if constexpr (kIsBF16<T>) {
    constexpr uint32_t kMagnitudes = 0x01DC01DCu, kKeep = 0x81C081C0u;
    const uint32_t low = select_bits<kMagnitudes>(codes << 2, codes << 8);
    const uint32_t high = select_bits<kMagnitudes>(codes >> 6, codes);
    return {{low << 4 & kKeep, low & kKeep, high << 4 & kKeep, high & kKeep}};
  } else {
    constexpr uint32_t kSigns = 0x80808080u, kKeep = 0x8E008E00u;
    const uint32_t even = select_bits<kSigns>(codes << 4, codes << 1);
    const uint32_t odd = select_bits<kSigns>(codes, codes >> 3);
    return {{even << 8 & kKeep, odd << 8 & kKeep, even & kKeep, odd & kKeep}};
  }
}

template <class T>
inline constexpr uint32_t kUndoSpread = kIsBF16<T> ? 0x7E807E80u : 0x74007400u;

// Up to this scale, one bf16 factor can both undo the spread and apply the scale.
inline constexpr uint32_t kMaxFoldedScale = 128;

LANEWISE_DEVICE uint32_t fold_scales(uint32_t low, uint32_t high) {
  return low * 0x80u + high * 0x800000u + 0x3F003F00u;
}

// Eight inputs, paired as spread_codes pairs weights.
LANEWISE_DEVICE Piece pair_four_apart(Piece x) {
  return {{__byte_perm(x.word[0], x.word[2], 0x5410), __byte_perm(x.word[0], x.word[2], 0x7632),
           __byte_perm(x.word[1], x.word[3], 0x5410), __byte_perm(x.word[1], x.word[3], 0x7632)}};
}

template <class T>
LANEWISE_DEVICE Piece scale_pairs(Piece pairs, uint32_t factors) {
  LANEWISE_UNROLL
  for (uint32_t& pair : pairs.word) pair = multiply_pairs<T>(pair, factors);
  return pairs;
}

// Pair j holds codes j and j + 4, times the two halves of `factors`.
template <class T>
LANEWISE_DEVICE Piece decode_codes(uint32_t codes, uint32_t factors) {
  return scale_pairs<T>(scale_pairs<T>(spread_codes<T>(codes), kUndoSpread<T>), factors);
}

// Both decoders give a warp its 32 lines of a stage, 32 of depth at a time: decode(use) calls
// use(operands, depth), with operands[depth / 16][line / 16].
// A lane first fetches kScales scales: scale i is for the source line and the block that scale_line(i) and
// scale_block(i) name. The decoder takes them both as bytes and as the factors to apply.

// Lane t decodes word t of a block, and its pair j lands where the multiplier expects piece j's word t.
struct Mxfp4InputOrder {
  static constexpr bool kIsNatural = false;

  LANEWISE_DEVICE static Piece piece(const uint32_t* block, int j) {
    Piece piece;
    LANEWISE_UNROLL
    for (int t = 0; t < 4; ++t)
      piece.word[t] = __byte_perm(block[4 * t + j / 2], block[4 * t + 2 + j / 2], j % 2 ? 0x7632 : 0x5410);
    return piece;
  }
};

// The codes run along the depth. The inputs must be in Mxfp4InputOrder.
template <class T, int kDepth, bool kFeedsWgmma>
class Mxfp4RowDecoder {
 public:
  static constexpr int kScales = kDepth / 32;

  // Scales 2i and 2i + 1 are for lines g and g + 8 of tile t % 2, in block 2i + t / 2.
  LANEWISE_DEVICE static int scale_line(int i) { return lane_id() % 2 * 16 + i % 2 * 8 + lane_id() / 4; }
  LANEWISE_DEVICE static int scale_block(int i) { return i / 2 * 2 + lane_id() % 4 / 2; }

  // Fetches the whole stage at once: a warp has few others to hide its waits behind.
  template <class Tile>
  LANEWISE_DEVICE Mxfp4RowDecoder(Tile codes, int warp, const uint32_t (&scales)[kScales],
                                  const float (&factors)[kScales]) {
    uint32_t largest = 0, held[kScales / 2];
    LANEWISE_UNROLL
    for (int block = 0; block < kScales; ++block) {
      load_quarters<false>(codes_[block],
                           codes.offset(codes.place(32 * warp + lane_id(), 0), codes.place(0, block)));
      largest = greater(largest, scales[block]);
    }
    // Each choice has its own copy of the multiplies, and a wgmma's four warps must all be in one.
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

  // The choice is made for the whole stage, so that decoding and multiplying can interleave.
  template <class Use>
  LANEWISE_DEVICE void decode(Use use) const {
    is_folded_ ? decode_as<true>(use) : decode_as<false>(use);
  }

 private:
  template <bool kIsFolded, class Use>
  LANEWISE_DEVICE void decode_as(Use use) const {
    LANEWISE_UNROLL
    for (int block = 0; block < kScales; ++block) {
      Lhs operands[2][2];
      LANEWISE_UNROLL
      for (int line = 0; line < 4; ++line) {  // g, g + 8, g + 16 and g + 24.
        const uint32_t codes = codes_[block][line], factor = twice(factors_[block][line / 2], line % 2);
        const Piece pairs =
            kIsFolded ? scale_pairs<T>(spread_codes<T>(codes), factor) : decode_codes<T>(codes, factor);
        LANEWISE_UNROLL
        for (int j = 0; j < 4; ++j) operands[j / 2][line / 2].pairs[j % 2 * 2 + line % 2] = pairs.word[j];
      }
      use(operands, 32 * block);
    }
  }

  // Written as a move, so that it folds into the multiply's operand.
  LANEWISE_DEVICE static uint32_t twice(uint32_t pair, int half) {
    uint16_t halves[2];
    asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(pair));
    asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(halves[half]));
    return pair;
  }

  uint32_t codes_[kScales][4], factors_[kScales][2];
  bool is_folded_;
};

// The codes run across the lines, so the warp's 32 lines are one block of each source line.
template <class T, int kDepth>
class Mxfp4ColumnDecoder {
 public:
  static_assert(kDepth == 2 * kLanes);
  static constexpr int kScales = 2;

  LANEWISE_DEVICE static int scale_line(int i) { return 2 * lane_id() + i; }
  // Which of the block's 32 codes a tile's line stands for.
  LANEWISE_DEVICE static int code_of(int tile, int line) { return line % 8 * 4 + 2 * tile + line / 8; }

  template <class Tile>
  LANEWISE_DEVICE Mxfp4ColumnDecoder(Tile codes, int warp, const uint32_t (&)[kScales],
                                     const float (&factors)[kScales])
      : factors_(pack<T>(factors[0], factors[1])) {
    LANEWISE_UNROLL
    for (int i = 0; i < 2; ++i)
      load_quarters<true>(codes_[i], codes.offset(codes.place(lane_id(), warp), codes.place(32 * i, 0)));
  }

  template <class Use>
  LANEWISE_DEVICE void decode(Use use) const {
    LANEWISE_UNROLL
    for (int half = 0; half < 2; ++half) {
      Lhs operands[2][2];
      LANEWISE_UNROLL
      for (int q = 0; q < 4; ++q) {
        const Piece pairs =
            decode_codes<T>(codes_[half][q], shuffle(factors_, 16 * half + 4 * q + lane_id() % 4));
        LANEWISE_UNROLL
        for (int j = 0; j < 4; ++j) operands[q / 2][j / 2].pairs[q % 2 * 2 + j % 2] = pairs.word[j];
      }
      use(operands, 32 * half);
    }
  }

 private:
  uint32_t codes_[2][4];  // Codes 4g to 4g + 3 of source lines 2t and 2t + 1, for each eight lines.
  uint32_t factors_;
};

}  // namespace lanewise::gpu
