// Adds up a tile's splits of the depth inside a cluster, so that they need not pass through global memory.
#pragma once

#include "arch/hopper/cluster.cuh"
#include "arch/hopper/handoff.cuh"
#include "linear/tile_feeds.cuh"

namespace lanewise::linear_gpu {

// Sums and writes every `step`th input from `first`. Remote loads are slow, so kRows are in flight at once.
template <int kRows, int kMaxSplits, class Place>
LANEWISE_DEVICE void add_splits(const PairWriter<2>& writer, int splits, int first, int step, int inputs,
                                Place place) {
  LANEWISE_NO_UNROLL
  for (; first < inputs; first += kRows * step) {
    int rows[kRows];
    LANEWISE_UNROLL
    for (int r = 0; r < kRows; ++r) rows[r] = first + r * step < inputs ? first + r * step : -1;
    float4 parts[kMaxSplits * kRows] = {};
    LANEWISE_UNROLL
    for (int i = 0; i < kMaxSplits * kRows; ++i) {
      if (i / kRows < 2 || i / kRows < splits)
        parts[i] = gpu::load_from_block(i / kRows, place(greater(rows[i % kRows], 0)));
    }
    float totals[kRows][4] = {};
    LANEWISE_UNROLL
    for (int i = 0; i < kMaxSplits * kRows; ++i) {
      float (&total)[4] = totals[i % kRows];
      total[0] += parts[i].x, total[1] += parts[i].y, total[2] += parts[i].z, total[3] += parts[i].w;
    }
    writer.write(rows, totals);
  }
}

// For every multiplying warp of the cluster, whose block of rank s has split s. Sums overwrite the stages.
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

  const int first = block.split * kDown + thread / kAcross, step = projection.splits * kDown;
  const auto place = [&](int input) { return (input * kStride + output) * sizeof(float); };
  if (projection.splits == 2) {
    add_splits<4, 2>(writer, projection.splits, first, step, block.group.count, place);
  } else {
    add_splits<1, kMaxClusterBlocks>(writer, projection.splits, first, step, block.group.count, place);
  }
  sync_warp();
  end_cluster_traffic();
  outlast_cluster_traffic();
}

}  // namespace lanewise::linear_gpu
