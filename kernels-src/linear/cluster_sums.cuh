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

  LANEWISE_NO_UNROLL
  for (int input = block.split * kDown + thread / kAcross; input < block.group.count;
       input += projection.splits * kDown) {
    float4 parts[kMaxClusterBlocks] = {};
    LANEWISE_UNROLL
    for (int split = 0; split < kMaxClusterBlocks; ++split) {
      if (split < projection.splits)
        parts[split] = load_from_block(split, (input * kStride + output) * sizeof(float));
    }
    float total[1][4] = {};
    LANEWISE_UNROLL
    for (const float4 part : parts)
      total[0][0] += part.x, total[0][1] += part.y, total[0][2] += part.z, total[0][3] += part.w;
    writer.write({projection.groups.row(block.group, input)}, total);
  }
  sync_warp();
  sync_cluster();
}

}  // namespace lanewise::linear_gpu
