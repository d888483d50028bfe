// The tiled linear kernel: a pipeline of stages in shared memory, over an Engine that fills and multiplies
// them.
//
// Weights wait in their stored form, and become the left operand in registers. The inputs are the right
// operand, so the sums are [output, input].
#pragma once

#include "linear/tile_feeds.cuh"

namespace lanewise::linear_gpu {

// Neighbouring blocks take the same weights for this many groups, which are usually one expert's.
inline constexpr int kGroupsInBand = 4;

template <class Engine>
LANEWISE_DEVICE BlockTile find_block_tile(const Projection& projection) {
  const uint32_t band_groups = lesser(projection.groups.max_count, kGroupsInBand);
  const uint32_t output_tiles = ceil_div(projection.width, Engine::kOutputs);
  const uint32_t in_band = blockIdx.x / band_groups, tile = in_band / projection.splits;
  const int group = tile / output_tiles * band_groups + blockIdx.x % band_groups;
  const int split = in_band % projection.splits;
  const int share = round_up(ceil_div(projection.depth, projection.splits), Engine::kDepth);
  return {group < projection.groups.count() ? projection.groups[group] : Group{},
          static_cast<int>(tile % output_tiles) * Engine::kOutputs, split * share,
          lesser(share, projection.depth - split * share), split};
}

// The sums leave through shared memory, 32 inputs at a time. Padded against bank conflicts.
inline constexpr int kSlabInputs = 32, kSlabStride = kWarpOutputs + 4;
inline constexpr int kSlabBytes = kSlabInputs * kSlabStride * sizeof(float);

// Turns the warp's sums around, so that neighbouring lanes write neighbouring outputs.
template <class Engine, int kInputTiles>
LANEWISE_DEVICE void write_sums(const Projection& projection, const BlockTile& block,
                                const gpu::Accumulator (&sums)[2][kInputTiles]) {
  using namespace gpu;
  float* slab = shared_at<float>(warp_id() * kSlabBytes);
  const int first_output = block.first_output + warp_id() * kWarpOutputs;
  const PairWriter writer(projection, block.group.expert, first_output / 2 + lane_id() % 16, block.split);

  LANEWISE_NO_UNROLL
  for (int first = 0; first < block.group.count; first += kSlabInputs) {
    const int rows = projection.groups.row(block.group, first + lane_id());
    LANEWISE_UNROLL
    for (int j = 0; j < kInputTiles; ++j) {
      if (16 * j / kSlabInputs * kSlabInputs != first) continue;
      LANEWISE_UNROLL
      for (int i = 0; i < 2 * Accumulator::kValues; ++i) {
        const int tile = i / Accumulator::kValues, value = i % Accumulator::kValues;
        const int input = 16 * j % kSlabInputs + Accumulator::column(value);
        const int output = Engine::output_of(tile, Accumulator::row(Accumulator::slot_of(value)));
        slab[input * kSlabStride + output] = sums[tile][j].values[value] * Engine::kUnit;
      }
    }
    sync_warp();
    writer.with_store([&](auto store) {
      LANEWISE_NO_UNROLL
      for (int eight = 0; eight < kSlabInputs && first + eight < block.group.count; eight += 8) {
        LANEWISE_UNROLL
        for (int two = 0; two < 8; two += 2) {
          const int input = eight + two + lane_id() / 16, row = shuffle(rows, input);
          const float* line = slab + input * kSlabStride - first_output;
          store(first + input < block.group.count, row, line[writer.first], line[writer.second]);
        }
      }
    });
    sync_warp();
  }
}

template <class Engine>
LANEWISE_DEVICE void multiply_tile(const Projection& projection) {
  using namespace gpu;
  constexpr int kAhead = Engine::kStages - Engine::kStagesInUse;
  const auto stage = [](uint32_t step) { return step % Engine::kStages * Engine::kStageBytes; };

  follow_previous_kernel();
  const BlockTile block = find_block_tile<Engine>(projection);
  if (block.group.count == 0) return;
  Engine engine(projection, block);
  LANEWISE_NO_UNROLL
  for (int step = 0; step < kAhead; ++step) {
    engine.start(stage(step), step * Engine::kDepth);
    commit_copies();
    engine.finish(stage(step));
  }

  Accumulator sums[2][Engine::kInputs / 16] = {};
  Engine::settle(sums);
  LANEWISE_NO_UNROLL
  for (int step = 0; step == 0 || step * Engine::kDepth < block.depth; ++step) {
    wait_for_copies<kAhead - 1>();
    Engine::publish_copies();
    sync_block();
    engine.start(stage(step + kAhead), (step + kAhead) * Engine::kDepth);
    commit_copies();
    engine.multiply(sums, stage(step), step * Engine::kDepth);
    engine.finish(stage(step + kAhead));
  }
  Engine::settle(sums);
  wait_for_copies<0>();
  sync_block();
  write_sums<Engine>(projection, block, sums);
}

template <class Engine, auto kKernel>
Status launch_tiles(const Projection& projection, const gpu::Context& context) {
  constexpr int kSharedBytes =
      greater<int>(Engine::kStages * Engine::kStageBytes, Engine::kShape.warps * kSlabBytes);
  static_assert(kSharedBytes <= Engine::kShape.shared_bytes);
  const int groups = projection.groups.max_count;
  const int64_t blocks = round_up(int64_t{groups}, lesser(groups, kGroupsInBand)) * projection.splits *
                         ceil_div(projection.width, Engine::kOutputs);
  return gpu::launch<kKernel>(context, blocks, Engine::kThreads, kSharedBytes, projection);
}

}  // namespace lanewise::linear_gpu
