// The queries of eight-bit attention on NVIDIA, which each warp rounds for itself.
#pragma once

#include "arch/nvidia/int8.cuh"
#include "attention/eight_bit/gpu/rounding.cuh"

namespace lanewise::attention {

// Writes 16 queries from `first_row` to a tile as bytes, and keeps each row's factor to exponents.
template <class Input>
struct ByteQueries {
  float factors[gpu::Accumulator::kRowSlots];

  template <class Tile>
  LANEWISE_DEVICE ByteQueries(const AttentionParams& params, const RowWork& work, Tile tile, int first_row) {
    using namespace gpu;
    using Element = typename HeadReader<Input>::Element;
    using Four = AlignedArray<uint32_t, sizeof(Element)>;
    constexpr int kWords = Tile::kRowVectors;
    LANEWISE_UNROLL
    for (int slot = 0; slot < Accumulator::kRowSlots; ++slot) {
      const int tile_row = first_row + Accumulator::row(slot);
      const Row row = work.row_at(work.own(tile_row));
      const HeadReader<Input> reader(params.q, work.batch, row.head, params.queries, params.head_size);
      Four loaded[kWords];
      LANEWISE_UNROLL
      for (int i = 0; i < kWords; ++i) {
        const int channel = 16 * i + 2 * Accumulator::column(0);
        loaded[i] =
            channel < params.head_size
                ? *reinterpret_cast<const Four*>(reader.data + row.token * reader.token_stride + channel)
                : Four{};
      }
      // The scale's sign goes into the queries, so that the largest product is the largest score.
      const auto word = [&](int i) -> uint32_t& {
        return shared_at<uint32_t>(tile.base + tile.place(tile_row, i))[lane_id() % 4];
      };
      factors[slot] = fabsf(params.scale) * kLog2E;
      if constexpr (kIsE4M3<Input>) {
        LANEWISE_UNROLL
        for (int i = 0; i < kWords; ++i)
          word(i) = loaded[i].values[0] ^ (params.scale < 0.0f ? 0x80808080u : 0);
      } else {
        uint32_t largest = 0;
        LANEWISE_UNROLL
        for (int i = 0; i < 2 * kWords; ++i) {
          const float2 pair = unpack<Input>(loaded[i / 2].values[i % 2]);
          largest = greater(largest, greater(magnitude_bits(pair.x), magnitude_bits(pair.y)));
        }
        const float scale = int8_scale(reduce_lanes<4>(largest, Max{})),
                    by = copysignf(1.0f / scale, params.scale);
        factors[slot] *= scale;
        LANEWISE_UNROLL
        for (int i = 0; i < kWords; ++i) {
          const float2 low = unpack<Input>(loaded[i].values[0]), high = unpack<Input>(loaded[i].values[1]);
          word(i) = pack_int8(low.x * by, low.y * by, high.x * by, high.y * by);
        }
      }
    }
  }
};

}  // namespace lanewise::attention
