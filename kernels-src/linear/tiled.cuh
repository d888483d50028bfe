// The tiled linear kernel: a pipeline of stages in shared memory, which an Engine fills and multiplies.
//
// Weights wait in their stored form, and become the left operand in registers. The inputs are the right
// operand, so the sums are [output, input].
#pragma once

#include "linear/tile_feeds.cuh"

namespace lanewise::linear_gpu {

// Neighbouring blocks take the same weights for this many groups, which are usually one expert's.
inline constexpr int kGroupsInBand = 4;

inline int64_t count_tiles(const Projection& projection, int tile_outputs) {
  const int64_t groups = projection.groups.max_count;
  return round_up(groups, lesser<int64_t>(groups, kGroupsInBand)) * projection.splits *
         ceil_div(projection.width, tile_outputs);
}

template <class Engine>
LANEWISE_DEVICE BlockTile find_block_tile(const Projection& projection, uint32_t index) {
  const uint32_t band_groups = lesser(projection.groups.max_count, kGroupsInBand);
  const uint32_t output_tiles = ceil_div(projection.width, Engine::kOutputs);
  const uint32_t in_band = index / band_groups, tile = in_band / projection.splits;
  const int group = tile / output_tiles * band_groups + index % band_groups;
  const int split = in_band % projection.splits;
  const int share = round_up(ceil_div(projection.depth, projection.splits), Engine::kDepth);
  return {group < projection.groups.count() ? projection.groups[group] : Group{},
          static_cast<int>(tile % output_tiles) * Engine::kOutputs, split * share,
          lesser(share, projection.depth - split * share), split};
}

// The sums leave through shared memory, 32 inputs at a time. Padded against bank conflicts.
inline constexpr int kSlabInputs = 32, kSlabStride = kWarpOutputs + 2;
inline constexpr int kSlabBytes = kSlabInputs * kSlabStride * sizeof(float);

// Turns the warp's sums around, so that neighbouring lanes write neighbouring outputs. A lane's kPairs should
// fit one store: two would each write half of a sector.
template <class Outputs, int kPairs = 2, int kInputTiles>
LANEWISE_DEVICE void write_sums(const Projection& projection, const BlockTile& block, int warp,
                                uint32_t slabs, const gpu::Accumulator (&sums)[2][kInputTiles]) {
  using namespace gpu;
  float* slab = shared_at<float>(slabs + warp * kSlabBytes);
  constexpr int kAcross = kWarpOutputs / 2 / kPairs, kDown = kLanes / kAcross, kRows = 4;
  const int first_pair = lane_id() % kAcross * kPairs;
  const PairWriter<kPairs> writer(projection, block.group.expert,
                                  (block.first_output + warp * kWarpOutputs) / 2 + first_pair, block.split);
  // The lane's sums lie in two runs.
  const bool apart = projection.pairs_apart();
  const float* own = slab + index_of(projection, first_pair, 0);
  int next_rows = projection.groups.row(block.group, lane_id());

  LANEWISE_NO_UNROLL
  for (int first = 0; first < block.group.count; first += kSlabInputs) {
    const int rows = next_rows;
    next_rows = projection.groups.row(block.group, first + kSlabInputs + lane_id());
    LANEWISE_UNROLL
    for (int j = 0; j < kInputTiles; ++j) {
      if (16 * j / kSlabInputs * kSlabInputs != first) continue;
      LANEWISE_UNROLL
      for (int i = 0; i < 2 * Accumulator::kValues; ++i) {
        const int tile = i / Accumulator::kValues, value = i % Accumulator::kValues;
        const int input = 16 * j % kSlabInputs + Accumulator::column(value);
        const int output = Outputs::output_of(tile, Accumulator::row(Accumulator::slot_of(value)));
        slab[input * kSlabStride + output] = sums[tile][j].values[value] * Outputs::kUnit;
      }
    }
    sync_warp();
    LANEWISE_NO_UNROLL
    for (int done = 0; done < lesser(kSlabInputs, block.group.count - first); done += kRows * kDown) {
      int own_rows[kRows];
      float pairs[kRows][2 * kPairs];
      LANEWISE_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const int input = done + kDown * r + lane_id() / kAcross, row = shuffle(rows, input);
        own_rows[r] = first + input < block.group.count ? row : -1;
        float runs[2 * kPairs];
        LANEWISE_UNROLL
        for (int i = 0; i < 2 * kPairs; i += 2) {
          const float2 two = *reinterpret_cast<const float2*>(own + input * kSlabStride + i +
                                                              (apart && i >= kPairs ? 8 - kPairs : 0));
          runs[i] = two.x;
          runs[i + 1] = two.y;
        }
        LANEWISE_UNROLL
        for (int i = 0; i < 2 * kPairs; ++i) pairs[r][i] = apart ? runs[i / 2 + i % 2 * kPairs] : runs[i];
      }
      writer.write(own_rows, pairs);
    }
    sync_warp();
  }
}

template <class Engine>
LANEWISE_DEVICE void multiply_tile(const Projection& projection) {
  using namespace gpu;
  constexpr int kAhead = Engine::kStages - 1;
  const auto stage = [](uint32_t step) { return step % Engine::kStages * Engine::kStageBytes; };

  follow_previous_kernel();
  const BlockTile block = find_block_tile<Engine>(projection, blockIdx.x);
  if (block.group.count == 0) return;
  Engine engine(projection, block);
  LANEWISE_NO_UNROLL
  for (int step = 0; step < kAhead; ++step) {
    engine.start(stage(step), step * Engine::kDepth);
    commit_copies();
    engine.finish(stage(step));
  }

  Accumulator sums[2][Engine::kInputs / 16] = {};
  LANEWISE_NO_UNROLL
  for (int step = 0; step * Engine::kDepth < block.depth; ++step) {
    wait_for_copies<kAhead - 1>();
    sync_block();
    engine.start(stage(step + kAhead), (step + kAhead) * Engine::kDepth);
    commit_copies();
    engine.multiply(sums, stage(step), step * Engine::kDepth);
    engine.finish(stage(step + kAhead));
  }
  wait_for_copies<0>();
  sync_block();
  write_sums<typename Engine::Outputs>(projection, block, warp_id(), 0, sums);
}

template <class Engine, auto kKernel>
Status launch_tiles(const Projection& projection, const gpu::Context& context) {
  constexpr int kSharedBytes =
      greater<int>(Engine::kStages * Engine::kStageBytes, Engine::kShape.warps * kSlabBytes);
  static_assert(kSharedBytes <= Engine::kShape.shared_bytes);
  return gpu::launch<kKernel>(context, count_tiles(projection, Engine::kOutputs), Engine::kThreads,
                              kSharedBytes, projection);
}

}  // namespace lanewise::linear_gpu
