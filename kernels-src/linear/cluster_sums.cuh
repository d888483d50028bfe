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

  // Another block's memory is slow to answer, so several rows and splits are asked for at once.
  constexpr int kBatch = 4, kSplitBatch = 5;
  const int step = projection.splits * kDown;
  LANEWISE_NO_UNROLL
  for (int first = block.split * kDown + thread / kAcross; first < block.group.count;
       first += kBatch * step) {
    int rows[kBatch];
    LANEWISE_UNROLL
    for (int r = 0; r < kBatch; ++r)
      rows[r] = first + r * step < block.group.count ? block.group.first + first + r * step : -1;
    float totals[kBatch][4] = {};
    LANEWISE_NO_UNROLL
    for (int done = 0; done < projection.splits; done += kSplitBatch) {
      float4 parts[kSplitBatch * kBatch] = {};
      LANEWISE_UNROLL
      for (int i = 0; i < kSplitBatch * kBatch; ++i) {
        const int split = done + i / kBatch, input = first + i % kBatch * step;
        if (split < projection.splits && rows[i % kBatch] >= 0)
          parts[i] = load_from_block(split, (input * kStride + output) * sizeof(float));
      }
      LANEWISE_UNROLL
      for (int i = 0; i < kSplitBatch * kBatch; ++i) {
        float (&total)[4] = totals[i % kBatch];
        total[0] += parts[i].x, total[1] += parts[i].y, total[2] += parts[i].z, total[3] += parts[i].w;
      }
    }
    writer.write(rows, totals);
  }
  sync_warp();
  sync_cluster();
}

}  // namespace lanewise::linear_gpu
