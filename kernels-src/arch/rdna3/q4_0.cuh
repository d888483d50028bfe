// Q4_0 codes to operands on RDNA3. The contracts are in nvidia/q4_0.cuh.
#pragma once

#include "arch/rdna3/tiles.cuh"

namespace lanewise::gpu {

template <class T, class Tile>
LANEWISE_DEVICE void load_q4_0(Lhs (&operands)[2][2], Tile codes, int first_line, int block) {
  const Piece all =
      *shared_at<Piece>(codes.offset(codes.place(first_line + lane_id(), 0), codes.place(0, block)));
  LANEWISE_UNROLL
  for (int half = 0; half < 2; ++half) {
    LANEWISE_UNROLL
    for (int i = 0; i < 8; ++i) {
      const uint32_t bytes = (all.word[i / 2] >> 4 * half & 0x0F0F0F0Fu) >> i % 2 * 16;
      share_own_line(operands[half], i,
                     pack_exact<T>(static_cast<float>(bytes & 0xFF) - 8.0f,
                                   static_cast<float>(bytes >> 8 & 0xFF) - 8.0f));
    }
  }
}

// The inputs are packed in the weights' own order, so the weights need no shuffling at all.
struct Int4Product {
  static constexpr int kInputBlockBytes = 16;
  static constexpr float kUnit = 1.0f;

  using Weights = Piece;
  using Inputs = Piece;

  LANEWISE_DEVICE static void store_input(uint8_t* block, int value) {
    const int later = shuffle_xor<16>(value);
    if (lane_id() < 16) block[lane_id()] = static_cast<uint8_t>((value & 15) | (later & 15) << 4);
  }

  template <class Tile>
  LANEWISE_DEVICE static Inputs load_inputs(Tile inputs, int line, int block) {
    return *shared_at<Piece>(inputs.offset(inputs.place(lane_id() % 16, 0), inputs.place(line, block)));
  }

  template <class Tile>
  LANEWISE_DEVICE static Weights load_weights(Tile codes, int line, int block) {
    Piece weights = load_inputs(codes, line, block);
    LANEWISE_UNROLL
    for (uint32_t& word : weights.word) word ^= 0x88888888u;
    return weights;
  }

  LANEWISE_DEVICE static Accumulator multiply(const Weights& weights, const Inputs& inputs, int start) {
    Vector<int, 8> sums = start;
    LANEWISE_UNROLL
    for (int i = 0; i < 4; i += 2) {
      const auto sixteen = [&](const Piece& piece) {
        return bit_cast<Vector<int, 2>>(Vector<uint32_t, 2>{piece.word[i], piece.word[i + 1]});
      };
      sums = __builtin_amdgcn_wmma_i32_16x16x16_iu4_w32(true, sixteen(inputs), true, sixteen(weights), sums,
                                                        false);
    }
    return {bit_cast<Vector<float, 8>>(sums)};
  }
};

}  // namespace lanewise::gpu
