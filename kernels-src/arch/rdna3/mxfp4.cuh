// MXFP4 codes to 16-bit values on RDNA3, where v_perm looks up four codes at once in a table of eight bytes.
#pragma once

#include "arch/rdna3/tiles.cuh"

namespace lanewise::gpu {

// The eight magnitudes, split into their high and low bytes.
template <class T>
struct MagnitudeTable {
  uint32_t high[2], low[2];

  // In f16 the products must be normal, which leaves their low bytes zero. In either type they are exact.
  LANEWISE_DEVICE explicit MagnitudeTable(float factor) {
    constexpr float kMagnitudes[8] = {0.0f, 0.5f, 1.0f, 1.5f, 2.0f, 3.0f, 4.0f, 6.0f};
    LANEWISE_UNROLL
    for (int half = 0; half < 2; ++half) {
      uint32_t pairs[2];
      LANEWISE_UNROLL
      for (int i = 0; i < 2; ++i) {
        const float first = kMagnitudes[4 * half + 2 * i], second = kMagnitudes[4 * half + 2 * i + 1];
        if constexpr (kIsBF16<T>) {
          pairs[i] = pack_exact<T>(first * factor, second * factor);
        } else {
          pairs[i] = bit_cast<uint32_t>(bit_cast<Vector<_Float16, 2>>(pack<T>(first, second)) *
                                        static_cast<_Float16>(factor));
        }
      }
      high[half] = pick_bytes(pairs[0], pairs[1], 0x07050301u);
      low[half] = pick_bytes(pairs[0], pairs[1], 0x06040200u);
    }
  }

  // Each byte of `codes` has a code in its low four bits. Writes two pairs.
  LANEWISE_DEVICE void decode(uint32_t codes, uint32_t* pairs) const {
    const uint32_t magnitudes = codes & 0x07070707u;
    const uint32_t highs = pick_bytes(high[0], high[1], magnitudes) | (codes << 4 & 0x80808080u);
    const uint32_t lows = kIsBF16<T> ? pick_bytes(low[0], low[1], magnitudes) : 0;
    pairs[0] = pick_bytes(lows, highs, 0x05010400u);
    pairs[1] = pick_bytes(lows, highs, 0x07030602u);
  }
};

// The decoders' contract is in nvidia/mxfp4.cuh.

template <class T, int kDepth>
struct Mxfp4RowDecoder {
  static constexpr int kScales = kDepth / 32;

  const float (&factors)[kScales];

  LANEWISE_DEVICE static int scale_line(int) { return lane_id(); }
  LANEWISE_DEVICE static int scale_block(int i) { return i; }

  LANEWISE_DEVICE explicit Mxfp4RowDecoder(const float (&scales)[kScales]) : factors(scales) {}

  template <class Tile>
  LANEWISE_DEVICE void load(Lhs (&operands)[2][2], Tile codes, int first_line, int block) const {
    const MagnitudeTable<T> table(factors[block]);
    const Piece all =
        *shared_at<Piece>(codes.offset(codes.place(first_line + lane_id(), 0), codes.place(0, block)));
    LANEWISE_UNROLL
    for (int w = 0; w < 4; ++w) {
      uint32_t pairs[4];
      table.decode(pick_bytes(all.word[w], all.word[w] >> 4, 0x05010400u), pairs);
      table.decode(pick_bytes(all.word[w], all.word[w] >> 4, 0x07030602u), pairs + 2);
      LANEWISE_UNROLL
      for (int i = 0; i < 4; ++i) share_own_line(operands[w / 2], w % 2 * 4 + i, pairs[i]);
    }
  }
};

// Each depth has its own scale here, so codes are looked up unscaled, as f16, and then multiplied.
template <class T, int kDepth>
struct Mxfp4ColumnDecoder {
  static_assert(kDepth == kLanes);
  static constexpr int kScales = 1;

  float factor;

  LANEWISE_DEVICE static int scale_line(int) { return lane_id(); }
  LANEWISE_DEVICE static int code_of(int tile, int line) { return 2 * line + tile; }

  LANEWISE_DEVICE explicit Mxfp4ColumnDecoder(const float (&scales)[kScales]) : factor(scales[0]) {}

  template <class Tile>
  LANEWISE_DEVICE void load(Lhs (&operands)[2][2], Tile codes, int block, int) const {
    const MagnitudeTable<F16> table(1.0f);
    LANEWISE_UNROLL
    for (int depth = 0; depth < kDepth; depth += 4) {
      uint32_t bytes = 0;
      float factors[4];
      LANEWISE_UNROLL
      for (int i = 0; i < 4; ++i) {
        bytes |= uint32_t{*shared_at<uint8_t>(
                     codes.offset(codes.place(0, block) + lane_id() % 16, codes.place(depth + i, 0)))}
                 << 8 * i;
        factors[i] = read_lane(factor, depth + i);
      }
      LANEWISE_UNROLL
      for (int tile = 0; tile < 2; ++tile) {
        uint32_t pairs[2];
        table.decode(bytes >> 4 * tile, pairs);
        LANEWISE_UNROLL
        for (int i = 0; i < 2; ++i) {
          const float2 values = unpack<F16>(pairs[i]);
          // Adding -0 changes nothing, and makes one fused instruction of the widening and the multiply.
          operands[depth / 16][tile].pairs[depth % 16 / 2 + i] =
              pack_exact<T>(fmaf(values.x, factors[2 * i], -0.0f), fmaf(values.y, factors[2 * i + 1], -0.0f));
        }
      }
    }
  }
};

}  // namespace lanewise::gpu
