// Turns a warp's 16 lines of sums around in shared memory, so that each thread writes whole pieces.
#pragma once

#include "arch/values.cuh"
#include "attention/choose.h"

namespace lanewise::attention {

template <int kWarps>
LANEWISE_DEVICE void sync_warps() {
  kWarps > 1 ? gpu::sync_block() : gpu::sync_warp();
}

// Scales each line by its factor, and calls write(line, channel, sums) for each piece of the first `lines`.
// With kWarps above 1, the block's warps hold parts of the same lines, which are added.
// Their slabs then start at offset 0.
template <int kWarps, int kTiles, class Write>
LANEWISE_DEVICE void pass_through_slab(uint32_t own_slab, const gpu::Accumulator (&tiles)[kTiles],
                                       const float (&factors)[gpu::Accumulator::kRowSlots], int lines,
                                       int head_size, Write write) {
  using namespace gpu;
  constexpr int kSlabTiles = kSlabChannels / 16, kLinePieces = kSlabChannels / kPieceElements,
                kWriters = kWarps * kLanes;
  LANEWISE_UNROLL
  for (int slab = 0; slab < kTiles / kSlabTiles; ++slab) {
    sync_warps<kWarps>();
    LANEWISE_UNROLL
    for (int i = 0; i < kSlabTiles * Accumulator::kValues; ++i) {
      const int tile = i / Accumulator::kValues, value = i % Accumulator::kValues,
                slot = Accumulator::slot_of(value);
      shared_at<float>(
          own_slab)[Accumulator::row(slot) * kSlabStride + 16 * tile + Accumulator::column(value)] =
          tiles[slab * kSlabTiles + tile].values[value] * factors[slot];
    }
    sync_warps<kWarps>();
    const int column = thread_id() % kLinePieces * kPieceElements, channel = slab * kSlabChannels + column;
    LANEWISE_NO_UNROLL
    for (int line = thread_id() % kWriters / kLinePieces; line < lesser(lines, 16) && channel < head_size;
         line += kWriters / kLinePieces) {
      const uint32_t place = (kWarps > 1 ? 0 : own_slab) + 4 * (line * kSlabStride + column);
      Values sums = *shared_at<Values>(place);
      LANEWISE_UNROLL
      for (int warp = 1; warp < kWarps; ++warp) {
        const Values part = *shared_at<Values>(place + warp * kSlabBytes);
        LANEWISE_UNROLL
        for (int i = 0; i < kPieceElements; ++i) sums.values[i] += part.values[i];
      }
      write(line, channel, sums);
    }
  }
}

}  // namespace lanewise::attention
