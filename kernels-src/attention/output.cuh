// Normalizes a warp's tile of rows and writes it out, or leaves it for the merge.
#pragma once

#include "attention/choose.h"
#include "attention/merge.cuh"

namespace lanewise::attention {

// With kKeyWarps above 1, the block's warps hold parts of the same rows, and are summed here. Shared memory
// must be free.
template <class T, int kKeyWarps, int kChannelTiles>
LANEWISE_DEVICE void write_rows(const AttentionParams& params, const BlockWork& work, Partials partials,
                                int splits, int first_row, const RunningSoftmax& softmax,
                                const gpu::Accumulator (&output)[kChannelTiles]) {
  using namespace gpu;
  const auto sync = [] { kKeyWarps > 1 ? sync_block() : sync_warp(); };
  const uint32_t own_slab = warp_id() * kSlabBytes, first_slab = kKeyWarps > 1 ? 0 : own_slab;

  float shares[Accumulator::kRowSlots];
  LANEWISE_UNROLL
  for (int slot = 0; slot < Accumulator::kRowSlots; ++slot) {
    const int tile_row = Accumulator::row(slot);
    const bool leads_row = Accumulator::column(0) == 0;
    const ExpSum own = softmax.total(slot);
    ExpSum total = own;
    if constexpr (kKeyWarps > 1) {
      if (leads_row) shared_at<ExpSum>(own_slab)[tile_row] = own;
      sync();
      total = {};
      LANEWISE_UNROLL
      for (int warp = 0; warp < kKeyWarps; ++warp) total.add(shared_at<ExpSum>(warp * kSlabBytes)[tile_row]);
    }
    const Row row = work.locate(first_row + tile_row);
    if (splits == 1) total.add_sink(params.sinks, row.head);
    shares[slot] = total.share_of(own.max);
    if (leads_row && own_slab == first_slab && first_row + tile_row < work.rows) {
      const int64_t number = row_number(params, work.batch, row);
      if (splits > 1) {
        partials.sums[number * splits + work.split] = total;
      } else if (params.lse) {
        params.lse[number] = total.log2() / kLog2E;
      }
    }
  }

  constexpr int kSlabTiles = kSlabChannels / 16, kRowPieces = kSlabChannels / kPieceElements;
  constexpr int kWriters = kKeyWarps * kLanes;
  LANEWISE_UNROLL
  for (int slab = 0; slab < kChannelTiles / kSlabTiles; ++slab) {
    sync();
    LANEWISE_UNROLL
    for (int tile = 0; tile < kSlabTiles; ++tile) {
      LANEWISE_UNROLL
      for (int i = 0; i < Accumulator::kValues; ++i) {
        const int slot = Accumulator::slot_of(i);
        shared_at<float>(
            own_slab)[Accumulator::row(slot) * kSlabStride + 16 * tile + Accumulator::column(i)] =
            output[slab * kSlabTiles + tile].values[i] * shares[slot];
      }
    }
    sync();
    LANEWISE_NO_UNROLL
    for (int piece = thread_id() % kWriters; piece < 16 * kRowPieces; piece += kWriters) {
      const int tile_row = piece / kRowPieces, column = piece % kRowPieces * kPieceElements;
      const int channel = slab * kSlabChannels + column;
      if (first_row + tile_row >= work.rows || channel >= params.head_size) continue;
      struct alignas(16) Eight {
        float values[kPieceElements];
      };
      const uint32_t place = first_slab + 4 * (tile_row * kSlabStride + column);
      Eight sum = *shared_at<Eight>(place);
      LANEWISE_UNROLL
      for (int warp = 1; warp < kKeyWarps; ++warp) {
        const Eight part = *shared_at<Eight>(place + warp * kSlabBytes);
        LANEWISE_UNROLL
        for (int i = 0; i < kPieceElements; ++i) sum.values[i] += part.values[i];
      }
      const Row row = work.locate(first_row + tile_row);
      if (splits > 1) {
        const int64_t part = row_number(params, work.batch, row) * splits + work.split;
        *reinterpret_cast<Eight*>(partials.outputs + part * params.head_size + channel) = sum;
      } else {
        Piece rounded;
        LANEWISE_UNROLL
        for (int i = 0; i < 4; ++i) rounded.word[i] = pack<T>(sum.values[2 * i], sum.values[2 * i + 1]);
        *reinterpret_cast<Piece*>(address_of(params.out, work.batch, row.token, row.head) + channel) =
            rounded;
      }
    }
  }
}

}  // namespace lanewise::attention
