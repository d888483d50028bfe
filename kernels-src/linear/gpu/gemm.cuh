// The GEMM kernel: a multistage pipeline in shared memory. A Mainloop type loads and multiplies each stage.
//
// MXFP4 stays packed in shared memory, and is decoded into A fragments. Planar weights are decoded on their
// way there. The inputs are the B operand, so accumulators are [output, input].
#pragma once

#include "linear/gpu/tile_loaders.cuh"

namespace lanewise::linear_gpu {

// Rasterization, for reuse in L2: consecutive blocks take the same output tile for this many groups, which
// usually share an expert.
inline constexpr int kGroupsInBand = 4;

inline int64_t count_tiles(const Projection& projection, int tile_outputs) {
  const int64_t groups = projection.groups.max_count;
  return round_up(groups, lesser<int64_t>(groups, kGroupsInBand)) * projection.splits *
         ceil_div(projection.size_n, tile_outputs);
}

template <class Mainloop>
LANEWISE_DEVICE BlockTile find_block_tile(const Projection& projection, uint32_t index) {
  const uint32_t band_groups = lesser(projection.groups.max_count, kGroupsInBand);
  const uint32_t output_tiles = ceil_div(projection.size_n, Mainloop::kOutputs);
  const uint32_t in_band = index / band_groups, tile = in_band / projection.splits;
  const int group = tile / output_tiles * band_groups + index % band_groups;
  const int split = in_band % projection.splits;
  const int share = round_up(ceil_div(projection.size_k, projection.splits), Mainloop::kTileK);
  return {group < projection.groups.count() ? projection.groups[group] : Group{},
          static_cast<int>(tile % output_tiles) * Mainloop::kOutputs, split * share,
          lesser(share, projection.size_k - split * share), split};
}

// Epilogue staging: sums pass through shared memory, 32 inputs at a time. Padded against bank conflicts.
inline constexpr int kStagingInputs = 32, kStagingStride = kWarpOutputs + 2;
inline constexpr int kStagingBytes = kStagingInputs * kStagingStride * sizeof(float);

// Transposes the warp's sums through its staging buffer, so that neighbouring lanes write neighbouring
// outputs. Choose kPairs so that a lane needs one store: two would each write half of a sector.
template <class Outputs, int kPairs = 2, int kInputTiles>
LANEWISE_DEVICE void write_sums(const Projection& projection, const BlockTile& block, int warp,
                                uint32_t staging_base, const gpu::Accumulator (&sums)[2][kInputTiles]) {
  using namespace gpu;
  float* staging = shared_at<float>(staging_base + warp * kStagingBytes);
  constexpr int kAcross = kWarpOutputs / 2 / kPairs, kDown = kLanes / kAcross, kRows = 4;
  const int first_pair = lane_id() % kAcross * kPairs;
  const Epilogue<kPairs, typename Outputs::Order> epilogue(
      projection, block.group.expert, (block.first_output + warp * kWarpOutputs) / 2 + first_pair,
      block.split);
  // If gates and ups are stored apart, the lane's sums are two separate runs in the staging buffer.
  const bool apart = projection.pairs_apart();
  const float* own = staging + index_of(projection, first_pair, 0);
  int next_rows = projection.groups.row(block.group, lane_id());

  LANEWISE_NO_UNROLL
  for (int first = 0; first < block.group.count; first += kStagingInputs) {
    const int rows = next_rows;
    next_rows = projection.groups.row(block.group, first + kStagingInputs + lane_id());
    LANEWISE_UNROLL
    for (int j = 0; j < kInputTiles; ++j) {
      if (16 * j / kStagingInputs * kStagingInputs != first) continue;
      LANEWISE_UNROLL
      for (int i = 0; i < 2 * Accumulator::kValues; ++i) {
        const int tile = i / Accumulator::kValues, value = i % Accumulator::kValues;
        const int input = 16 * j % kStagingInputs + Accumulator::column(value);
        const int output = Outputs::output_of(tile, Accumulator::row(Accumulator::slot_of(value)));
        staging[input * kStagingStride + output] = sums[tile][j].values[value] * Outputs::kUnit;
      }
    }
    sync_warp();
    LANEWISE_NO_UNROLL
    for (int done = 0; done < lesser(kStagingInputs, block.group.count - first); done += kRows * kDown) {
      int own_rows[kRows];
      float pairs[kRows][2 * kPairs];
      LANEWISE_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const int input = done + kDown * r + lane_id() / kAcross, row = shuffle(rows, input);
        own_rows[r] = first + input < block.group.count ? row : -1;
        float runs[2 * kPairs];
        LANEWISE_UNROLL
        for (int i = 0; i < 2 * kPairs; i += 2) {
          const float2 two = *reinterpret_cast<const float2*>(own + input * kStagingStride + i +
                                                              (apart && i >= kPairs ? 8 - kPairs : 0));
          runs[i] = two.x;
          runs[i + 1] = two.y;
        }
        LANEWISE_UNROLL
        for (int i = 0; i < 2 * kPairs; ++i) pairs[r][i] = apart ? runs[i / 2 + i % 2 * kPairs] : runs[i];
      }
      epilogue.write(own_rows, pairs);
    }
    sync_warp();
  }
}

template <class Mainloop>
LANEWISE_DEVICE void multiply_tile(const Projection& projection) {
  using namespace gpu;
  constexpr int kAhead = Mainloop::kStages - 1;
  const auto stage = [](uint32_t step) { return step % Mainloop::kStages * Mainloop::kStageBytes; };

  pdl_wait_and_trigger();
  const BlockTile block = find_block_tile<Mainloop>(projection, blockIdx.x);
  if (block.group.count == 0) return;
  Mainloop mainloop(projection, block);
  LANEWISE_NO_UNROLL
  for (int step = 0; step < kAhead; ++step) {
    mainloop.start(stage(step), step * Mainloop::kTileK);
    commit_copies();
    mainloop.finish(stage(step));
  }

  Accumulator sums[2][Mainloop::kInputs / 16] = {};
  const auto multiply_stages = [&](auto is_short) {
    LANEWISE_NO_UNROLL
    for (int step = 0; step * Mainloop::kTileK < block.size_k; ++step) {
      wait_for_copies<kAhead - 1>();
      sync_block();
      mainloop.template multiply<decltype(is_short)::value>(sums, stage(step), step * Mainloop::kTileK, [&] {
        mainloop.start(stage(step + kAhead), (step + kAhead) * Mainloop::kTileK);
        commit_copies();
      });
      mainloop.finish(stage(step + kAhead));
    }
  };
  constexpr int kShort = Mainloop::kMostInShortLoop;
  if constexpr (kShort == 0 || kShort == Mainloop::kInputs) {
    multiply_stages(std::bool_constant<kShort != 0>{});
  } else {
    block.group.count <= kShort ? multiply_stages(std::true_type{}) : multiply_stages(std::false_type{});
  }
  wait_for_copies<0>();
  sync_block();
  write_sums<typename Mainloop::Outputs>(projection, block, warp_id(), 0, sums);
}

template <class Mainloop, auto kKernel>
Status launch_tiles(const Projection& projection, const gpu::Context& context) {
  constexpr int kSharedBytes =
      greater<int>(Mainloop::kStages * Mainloop::kStageBytes, Mainloop::kShape.warps * kStagingBytes);
  static_assert(kSharedBytes <= Mainloop::kShape.shared_bytes);
  return gpu::launch<kKernel>(context, count_tiles(projection, Mainloop::kOutputs), Mainloop::kThreads,
                              kSharedBytes, projection);
}

}  // namespace lanewise::linear_gpu
