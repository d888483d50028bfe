// Q4_0 codes to operands on NVIDIA. Byte j of a block has element j in its low half and j + 16 in its high
// one. Operands are the codes minus 8, exactly; the caller scales each block's sums.
#pragma once

#include "arch/nvidia/tiles.cuh"

namespace lanewise::gpu {

// A warp's 32 lines of one block, as operands[depth / 16][line / 16].
template <class T, class Tile>
LANEWISE_DEVICE void load_q4_0(Lhs (&operands)[2][2], Tile codes, int first_line, int block) {
  // With this exponent, the lowest mantissa bit counts ones.
  constexpr uint32_t kOrigin = kIsBF16<T> ? 0x43004300u : 0x64006400u;
  constexpr uint32_t kOnes = kIsBF16<T> ? 0x3F803F80u : 0x3C003C00u, kMinusEight = kOrigin | 0x80088008u;
  const uint32_t own = codes.place(first_line + lane_id() / 4, 0),
                 bytes_2t_and_next = 0x1100 + 0x2222 * (lane_id() % 4);
  LANEWISE_UNROLL
  for (int i = 0; i < 4; ++i) {
    const Piece all = *shared_at<Piece>(codes.offset(own, codes.place(8 * i, block)));
    LANEWISE_UNROLL
    for (int j = 0; j < 4; ++j) {
      const uint32_t bytes = __byte_perm(all.word[j % 2 * 2], all.word[j % 2 * 2 + 1], bytes_2t_and_next);
      operands[j / 2][i / 2].pairs[j % 2 * 2 + i % 2] =
          multiply_add_pairs<T>(select_bits<0x000F000Fu>(bytes >> j / 2 * 4, kOrigin), kOnes, kMinusEight);
    }
  }
}

// One block of int4 by int4, on the int8 multiplier: later cards have no int4 one.
struct Int4Product {
  static constexpr int kInputBlockBytes = 32;
  static constexpr float kUnit = 1.0f / 16;  // A weight sits in the top of its byte.

  using Weights = Lhs;
  using Inputs = Rhs;

  // Stores a lane's own one of the block's 32 values.
  LANEWISE_DEVICE static void store_input(uint8_t* block, int value) {
    block[lane_id()] = static_cast<uint8_t>(value);
  }

  template <class Tile>
  LANEWISE_DEVICE static Inputs load_inputs(Tile inputs, int line, int block) {
    return inputs.template load<Rhs>(line, 16 * block);
  }

  template <class Tile>
  LANEWISE_DEVICE static Weights load_weights(Tile codes, int line, int block) {
    const uint32_t own = codes.place(line + lane_id() / 4, 0) + lane_id() % 4 * 4;
    Weights weights;
    LANEWISE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const uint32_t word =
          *shared_at<uint32_t>(codes.offset(own, codes.place(8 * half, block))) ^ 0x88888888u;
      weights.pairs[half] = word << 4 & 0xF0F0F0F0u;
      weights.pairs[half + 2] = word & 0xF0F0F0F0u;
    }
    return weights;
  }

  // The bits of each value are `start` plus an integer dot product.
  LANEWISE_DEVICE static Accumulator multiply(const Weights& weights, const Inputs& inputs, int start) {
    Accumulator tile;
    LANEWISE_UNROLL
    for (int half = 0; half < 2; ++half) {
      int sums[4];
      asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
          "{%10, %10, %10, %10};"
          : "=r"(sums[0]), "=r"(sums[1]), "=r"(sums[2]), "=r"(sums[3])
          : "r"(weights.pairs[0]), "r"(weights.pairs[1]), "r"(weights.pairs[2]), "r"(weights.pairs[3]),
            "r"(inputs.pairs[2 * half]), "r"(inputs.pairs[2 * half + 1]), "r"(start));
      LANEWISE_UNROLL
      for (int i = 0; i < 4; ++i) tile.values[4 * half + i] = bit_cast<float>(sums[i]);
    }
    return tile;
  }
};

}  // namespace lanewise::gpu
