// Widens E2M1 codes on RDNA3, for MXFP4 and NVFP4. One v_perm looks up four codes in a table of eight bytes.
#pragma once

#include "arch/gpu.cuh"

namespace lanewise::gpu {

// The eight E2M1 magnitudes times a factor, split into their high and low bytes.
template <class T>
struct MagnitudeTable {
  uint32_t high[2], low[2];

  // The products are exact in either type. In f16 they must be normal, which makes their low bytes zero.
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

  // For inputs in E2m1Order.
  LANEWISE_DEVICE void decode_block(const uint32_t (&codes)[4], Vector16 (&weights)[4]) const {
    LANEWISE_UNROLL
    for (int i = 0; i < 4; ++i) {
      decode(codes[i], weights[i].word);
      decode(codes[i] >> 4, weights[i].word + 2);
    }
  }
};

struct E2m1Order {
  // The even inputs and then the odd, as the low nibbles are decoded before the high.
  LANEWISE_DEVICE static Vector16 arrange(Vector16 x) {
    return {{pick_bytes(x.word[0], x.word[1], kLowHalves), pick_bytes(x.word[2], x.word[3], kLowHalves),
             pick_bytes(x.word[0], x.word[1], kHighHalves), pick_bytes(x.word[2], x.word[3], kHighHalves)}};
  }
};

}  // namespace lanewise::gpu
