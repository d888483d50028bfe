// Q4_0 times int4 activations, on NVIDIA. gpu.cuh has the contract.
#pragma once

#include "arch/nvidia/tiles.cuh"

namespace lanewise::gpu {

// Uses the int8 mma, since later cards have no int4 one.
struct Int4Product {
  static constexpr int kInputBlockBytes = 32;
  // Undoes the factor of 16 from keeping a weight in its byte's high nibble.
  static constexpr float kUnit = 1.0f / 16;

  using Weights = FragmentA;
  using Inputs = FragmentB;

  // Each lane stores one of the block's 32 values.
  LANEWISE_DEVICE static void store_input(uint8_t* block, int value) {
    block[lane_id()] = static_cast<uint8_t>(value);
  }

  template <class Tile>
  LANEWISE_DEVICE static Inputs load_inputs(Tile inputs, int row, int block) {
    return inputs.template load<FragmentB>(row, 16 * block);
  }

  template <class Tile>
  LANEWISE_DEVICE static Weights load_weights(Tile codes, int row, int block) {
    const uint32_t own = codes.place(row + lane_id() / 4, 0) + lane_id() % 4 * 4;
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

  // Each value of the result holds integer bits, not a float: `start` plus the dot product.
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
