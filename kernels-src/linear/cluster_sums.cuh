// Adds up a tile's splits of the depth inside a cluster, so that they need not pass through global memory.
#pragma once

#include "arch/hopper/cluster.cuh"
#include "arch/hopper/handoff.cuh"
#include "linear/tile_feeds.cuh"

namespace lanewise::linear_gpu {

// For every multiplying warp of the cluster, whose block of rank s has split s. The sums take the stages'
// place.
template <class Tiles>
LANEWISE_DEVICE void write_cluster_sums(const Projection& projection, const BlockTile& block, int warp,
                                        const typename Tiles::Sums& sums) {
  using namespace gpu;
  using Outputs = typename Tiles::Reader;
  constexpr int kStride = Tiles::kOutputs + 4;  // Padded against bank conflicts.
  constexpr int kAcross = Tiles::kOutputs / 4, kDown = Tiles::kThreads / kAcross;
  static_assert(Tiles::kInputs * kStride * sizeof(float) <= Tiles::kStages * Tiles::kStageBytes);

  sync_multipliers<Tiles::kThreads>();
  LANEWISE_UNROLL
  for (int i = 0; i < Tiles::kInputs; ++i) {
    const int value = i % 8, tile = i / 8 % 2, input = i / 16 * 16 + Accumulator::column(value);
    const int output =
        warp * kWarpOutputs + Outputs::output_of(tile, Accumulator::row(Accumulator::slot_of(value)));
    shared_at<float>(0)[input * kStride + output] = sums[tile][i / 16].values[value];
  }
  const int thread = warp * kLanes + lane_id(), output = thread % kAcross * 4;
  const PairWriter<2> writer(projection, block.group.expert, (block.first_output + output) / 2, 0);
  sync_cluster();

#ifndef X_B
#define X_B 1
#endif
  constexpr int kRows = X_B;
  const int step = projection.splits * kDown;
  LANEWISE_NO_UNROLL
  for (int first = block.split * kDown + thread / kAcross; first < block.group.count; first += kRows * step) {
    int rows[kRows];
    float totals[kRows][4] = {};
    LANEWISE_UNROLL
    for (int r = 0; r < kRows; ++r) rows[r] = first + r * step < block.group.count ? first + r * step : -1;
#ifdef X_ROLL
    LANEWISE_NO_UNROLL
    for (int split = 0; split < projection.splits; ++split) {
      LANEWISE_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const float4 part = load_from_block(split, (greater(rows[r], 0) * kStride + output) * sizeof(float));
        totals[r][0] += part.x, totals[r][1] += part.y, totals[r][2] += part.z, totals[r][3] += part.w;
      }
    }
#else
    float4 parts[kMaxClusterBlocks * kRows] = {};
    LANEWISE_UNROLL
    for (int i = 0; i < kMaxClusterBlocks * kRows; ++i) {
      if (i / kRows < projection.splits)
        parts[i] =
            load_from_block(i / kRows, (greater(rows[i % kRows], 0) * kStride + output) * sizeof(float));
    }
    LANEWISE_UNROLL
    for (int i = 0; i < kMaxClusterBlocks * kRows; ++i) {
      float (&total)[4] = totals[i % kRows];
      total[0] += parts[i].x, total[1] += parts[i].y, total[2] += parts[i].z, total[3] += parts[i].w;
    }
#endif
    writer.write(rows, totals);
  }
  sync_warp();
  outlast_cluster_readers();
}

}  // namespace lanewise::linear_gpu
