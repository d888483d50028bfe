// Q4_0 times int4 activations, on RDNA3. gpu.cuh has the contract.
#pragma once

#include "arch/rdna3/tiles.cuh"

namespace lanewise::gpu {

// Uses the int4 WMMA. The inputs are packed in Q4_0's own nibble order, so the weights need no permuting.
struct Int4Product {
  static constexpr int kInputBlockBytes = 16;
  static constexpr float kUnit = 1.0f;

  using Weights = Vector16;
  using Inputs = Vector16;

  LANEWISE_DEVICE static void store_input(uint8_t* block, int value) {
    const int later = shuffle_xor<16>(value);
    if (lane_id() < 16) block[lane_id()] = static_cast<uint8_t>((value & 15) | (later & 15) << 4);
  }

  template <class Tile>
  LANEWISE_DEVICE static Inputs load_inputs(Tile inputs, int row, int block) {
    return *shared_at<Vector16>(inputs.offset(inputs.place(lane_id() % 16, 0), inputs.place(row, block)));
  }

  template <class Tile>
  LANEWISE_DEVICE static Weights load_weights(Tile codes, int row, int block) {
    Vector16 weights = load_inputs(codes, row, block);
    LANEWISE_UNROLL
    for (uint32_t& word : weights.word) word ^= 0x88888888u;
    return weights;
  }

  LANEWISE_DEVICE static Accumulator multiply(const Weights& weights, const Inputs& inputs, int start) {
    Vector<int, 8> sums = start;
    LANEWISE_UNROLL
    for (int i = 0; i < 4; i += 2) {
      const auto sixteen = [&](const Vector16& vector) {
        return bit_cast<Vector<int, 2>>(Vector<uint32_t, 2>{vector.word[i], vector.word[i + 1]});
      };
      sums = __builtin_amdgcn_wmma_i32_16x16x16_iu4_w32(true, sixteen(inputs), true, sixteen(weights), sums,
                                                        false);
    }
    return {bit_cast<Vector<float, 8>>(sums)};
  }
};

}  // namespace lanewise::gpu
