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

// Pair j holds codes j and j + 4, times the two halves of `factors`.
template <class T>
LANEWISE_DEVICE Piece decode_codes(uint32_t codes, uint32_t factors) {
  constexpr uint32_t kUndoSpread = kIsBF16<T> ? 0x7E807E80u : 0x74007400u;
  Piece pairs = spread_codes<T>(codes);
  LANEWISE_UNROLL
  for (uint32_t& pair : pairs.word) pair = multiply_pairs<T>(multiply_pairs<T>(pair, kUndoSpread), factors);
  return pairs;
}

// Both decoders give a warp its 32 lines, as two tiles, 32 of depth at a time. A lane first loads kScales
// scales; scale i is for the source line and the block that scale_line(i) and scale_block(i) name.

// The codes run along the depth.
template <class T, int kDepth>
struct Mxfp4RowDecoder {
  static constexpr int kScales = kDepth / 32;

  uint32_t factors[kScales / 2];  // Lines g and g + 8 of tile t % 2, in block 2i + t / 2.

  LANEWISE_DEVICE static int scale_line(int i) { return lane_id() % 2 * 16 + i % 2 * 8 + lane_id() / 4; }
  LANEWISE_DEVICE static int scale_block(int i) { return i / 2 * 2 + lane_id() % 4 / 2; }

  LANEWISE_DEVICE explicit Mxfp4RowDecoder(const float (&scales)[kScales]) {
    LANEWISE_UNROLL
    for (int i = 0; i < kScales / 2; ++i) factors[i] = pack<T>(scales[2 * i], scales[2 * i + 1]);
  }

  template <class Tile>
  LANEWISE_DEVICE void load(Lhs (&operands)[2][2], Tile codes, int first_line, int block) const {
    const uint32_t byte_t_of_both = 0x40 + 0x11 * (lane_id() % 4);
    LANEWISE_UNROLL
    for (int tile = 0; tile < 2; ++tile) {
      const uint32_t both = __shfl_sync(kAllLanes, factors[block / 2], block % 2 * 2 + tile, 4);
      LANEWISE_UNROLL
      for (int half = 0; half < 2; ++half) {
        const uint32_t own = codes.place(first_line + lane_id() / 4, 0);
        const Piece all = *shared_at<Piece>(codes.offset(own, codes.place(16 * tile + 8 * half, block)));
        // The lane's depths are byte t of each word. Each byte's two codes must land four places apart.
        const uint32_t bytes = __byte_perm(__byte_perm(all.word[0], all.word[1], byte_t_of_both),
                                           __byte_perm(all.word[2], all.word[3], byte_t_of_both), 0x5140);
        const uint32_t apart =
            select_bits<0x0F0F0000u>(bytes << 12, select_bits<0x0000F0F0u>(bytes >> 12, bytes));
        const Piece pairs = decode_codes<T>(apart, __byte_perm(both, 0, half ? 0x3232 : 0x1010));
        operands[0][tile].pairs[half] = pairs.word[0];
        operands[0][tile].pairs[half + 2] = pairs.word[1];
        operands[1][tile].pairs[half] = pairs.word[2];
        operands[1][tile].pairs[half + 2] = pairs.word[3];
      }
    }
  }
};

// The codes run across the lines, so the warp's 32 lines are one block of each source line.
template <class T, int kDepth>
struct Mxfp4ColumnDecoder {
  static_assert(kDepth == 2 * kLanes);
  static constexpr int kScales = 2;

  uint32_t factors;

  LANEWISE_DEVICE static int scale_line(int i) { return 2 * lane_id() + i; }
  // Which of the block's 32 codes a tile's line stands for.
  LANEWISE_DEVICE static int code_of(int tile, int line) { return line % 8 * 4 + 2 * tile + line / 8; }

  LANEWISE_DEVICE explicit Mxfp4ColumnDecoder(const float (&scales)[kScales])
      : factors(pack<T>(scales[0], scales[1])) {}

  template <class Tile>
  LANEWISE_DEVICE void load(Lhs (&operands)[2][2], Tile codes, int block, int depth) const {
    uint32_t quarters[4];  // Codes 4g to 4g + 3 of source lines 2t and 2t + 1.
    load_quarters<true>(quarters, codes.offset(codes.place(lane_id(), block), codes.place(depth, 0)));
    LANEWISE_UNROLL
    for (int q = 0; q < 4; ++q) {
      const Piece pairs = decode_codes<T>(quarters[q], shuffle(factors, depth / 2 + 4 * q + lane_id() % 4));
      LANEWISE_UNROLL
      for (int j = 0; j < 4; ++j) operands[q / 2][j / 2].pairs[q % 2 * 2 + j % 2] = pairs.word[j];
    }
  }
};

}  // namespace lanewise::gpu
