// Reduces a tile's split-K partial sums within a cluster, so that they never pass through global memory.
#pragma once

#include "arch/hopper/cluster.cuh"
#include "arch/hopper/pipeline.cuh"
#include "linear/gpu/tile_loaders.cuh"

namespace lanewise::linear_gpu {

// Sums and writes every `step`th input from `first`. Remote loads are slow, so kRows are in flight at once.
template <int kRows, int kMaxSplits, class Place>
LANEWISE_DEVICE void add_splits(const Epilogue<2>& epilogue, int splits, int first, int step, int inputs,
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
    epilogue.write(rows, totals);
  }
}

// Every consumer warp of the cluster calls this. The block of rank s has split s. Each block leaves its sums
// in shared memory, over its stages, and then reduces its own share of the inputs.
template <class Tiles>
LANEWISE_DEVICE void write_cluster_sums(const Projection& projection, const BlockTile& block, int warp,
                                        const typename Tiles::Sums& sums) {
  using namespace gpu;
  using Outputs = typename Tiles::Reader;
  constexpr int kStride = Tiles::kOutputs + 4;  // Padded against bank conflicts.
  constexpr int kAcross = Tiles::kOutputs / 4, kDown = Tiles::kThreads / kAcross;
  static_assert(Tiles::kInputs * kStride * sizeof(float) <= Tiles::kStages * Tiles::kStageBytes);

  sync_consumers<Tiles::kThreads>();
  LANEWISE_UNROLL
  for (int i = 0; i < Tiles::kInputs; ++i) {
    const int value = i % 8, tile = i / 8 % 2, input = i / 16 * 16 + Accumulator::column(value);
    const int output =
        warp * kWarpOutputs + Outputs::output_of(tile, Accumulator::row(Accumulator::slot_of(value)));
    shared_at<float>(0)[input * kStride + output] = sums[tile][i / 16].values[value];
  }
  const int thread = warp * kLanes + lane_id(), output = thread % kAcross * 4;
  const Epilogue<2> epilogue(projection, block.group.expert, (block.first_output + output) / 2, 0);
  sync_cluster();

  const int first = block.split * kDown + thread / kAcross, step = projection.splits * kDown;
  const auto place = [&](int input) { return (input * kStride + output) * sizeof(float); };
  if (projection.splits == 2) {
    add_splits<4, 2>(epilogue, projection.splits, first, step, block.group.count, place);
  } else {
    add_splits<1, kMaxClusterBlocks>(epilogue, projection.splits, first, step, block.group.count, place);
  }
  sync_warp();
  end_cluster_traffic();
  outlast_cluster_traffic();
}

}  // namespace lanewise::linear_gpu
