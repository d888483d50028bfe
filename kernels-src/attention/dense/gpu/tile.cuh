// One block's part of attention forward, on the portable path.
//
// K and V each have one buffer in shared memory. V loads while the scores are computed, and the next K loads
// while V is multiplied.
#pragma once

#include "attention/choose.h"
#include "attention/common/gpu/alibi.cuh"
#include "attention/common/gpu/dropout.cuh"
#include "attention/common/gpu/epilogue.cuh"

namespace lanewise::attention {

using namespace gpu;

template <int kChannels, Kernel kKernel>
struct Tiling {
  static constexpr TileShape kShape = tile_shape(kVendor, kKernel, kChannels);
  static constexpr int kRows = kShape.rows(), kKeys = kShape.keys, kThreads = kShape.threads();
  static constexpr int kKeyWarps = kShape.key_warps, kBlocks = kShape.blocks_per_sm;
  static constexpr int kRowTiles = kShape.warp_tiles, kKeyTiles = kKeys / 16 / kKeyWarps;  // Of one warp.
  static constexpr bool kQueriesInRegisters = kShape.queries_in_registers;
  static constexpr Kernel kKind = kKernel;
  static_assert(kKeyWarps == 1 || kShape.row_warps == 1);

  LANEWISE_DEVICE static KMajorTile<kRows, kChannels> query_tile() {
    return {{kQueriesInRegisters ? 0 : 2 * KMajorTile<kKeys, kChannels>::kBytes}};
  }
};

// Waits for a tile's copy. The barrier also means that every warp is done reading the other tile.
template <class Copy, class Tile>
LANEWISE_DEVICE void await(Copy& copy, Tile tile) {
  copy.finish(tile);
  wait_for_copies<0>();
  sync_block();
}

// start_queries() starts to fill the query tile. Without kHasMasks there are no masks, documents, pages,
// ALiBi or dropout.
template <class T, int kChannels, Kernel kKernel, bool kHasMasks, class StartQueries>
LANEWISE_DEVICE void attend_tile(const Problem& problem, const RowWork& work, Partials partials,
                                 StartQueries start_queries) {
  using Shape = Tiling<kChannels, kKernel>;
  constexpr int kRowTiles = Shape::kRowTiles, kKeyTiles = Shape::kKeyTiles, kChannelTiles = kChannels / 16;
  constexpr bool kIsPlain = kKernel == Kernel::kPlainRows, kDecodes = kKernel == Kernel::kFewRows;
  const AttentionParams& params = problem.params;
  // The shuffle tells the compiler that the value is warp-uniform, which frees registers.
  const int warp_row =
      Shape::kKeyWarps > 1 ? 0 : (kIsPlain ? shuffle(warp_id(), 0) : warp_id()) * 16 * kRowTiles;
  const int warp_key = Shape::kKeyWarps > 1 ? warp_id() * 16 * kKeyTiles : 0;

  using KeyTile = KMajorTile<Shape::kKeys, kChannels>;
  using ValueTile = MnMajorTile<Shape::kKeys, kChannels>;
  const KeyTile key_tile{{0}};
  const ValueTile value_tile{{KeyTile::kBytes}};
  const auto query_tile = Shape::query_tile();
  TileCopy<KeyTile, Shape::kThreads, kDecodes> keys;
  TileCopy<ValueTile, Shape::kThreads, kDecodes> values;
  const auto start = [&](auto& copy, auto tile, const HeadRows& tensor, Step step) {
    StepKeys<Shape::kKeys, !kHasMasks>(problem, work, step).start(copy, tile, tensor);
    commit_copies();
  };

  FragmentA queries[kRowTiles][kChannelTiles];
  const auto load_queries = [&](int c) {
    LANEWISE_UNROLL
    for (int r = 0; r < kRowTiles; ++r)
      queries[r][c] = query_tile.template load<FragmentA>(warp_row + 16 * r, 16 * c);
  };
  start_queries();
  if constexpr (Shape::kQueriesInRegisters) {
    wait_for_copies<0>();
    sync_block();
    LANEWISE_UNROLL
    for (int c = 0; c < kChannelTiles; ++c) load_queries(c);
    sync_block();
  }
  Steps<RowWork, Shape::kKeys, kHasMasks> steps(work, problem.map);
  Step step = steps.take();
  start(keys, key_tile, params.k, step);
  await(keys, key_tile);

  constexpr bool kRoundsAll = kIsPlain && kChannels == 128;  // It has no register to spare.
  OnlineSoftmax softmax[kRowTiles];
  Accumulator output[kRowTiles][kChannelTiles] = {};
  while (steps.has(step)) {
    start(values, value_tile, params.v, step);
    Accumulator scores[kRowTiles][kKeyTiles] = {};
    LANEWISE_UNROLL
    for (int c = 0; c < kChannelTiles; ++c) {
      if constexpr (!Shape::kQueriesInRegisters) load_queries(c);
      LANEWISE_UNROLL
      for (int j = 0; j < kKeyTiles; ++j) {
        const FragmentB key = key_tile.template load<FragmentB>(warp_key + 16 * j, 16 * c);
        LANEWISE_UNROLL
        for (int r = 0; r < kRowTiles; ++r) multiply_add<T>(scores[r][j], queries[r][c], key);
      }
      limit_lookahead();
    }
    await(values, value_tile);

    const Step current = step;
    step = steps.take();
    if (!kCopiesHoldRegisters) start(keys, key_tile, params.k, step);
    LANEWISE_UNROLL
    for (int r = 0; r < kRowTiles; ++r) {
      if (!kIsPlain && problem.scale.needs_pass) {
        scale_scores(scores[r], problem.scale);
        if (kHasMasks && params.alibi.slopes)
          add_alibi(scores[r], params, work, warp_row + 16 * r, current.first + warp_key);
      }
      if (current.is_mixed)
        mask_by_content(scores[r], problem, work, warp_row + 16 * r, current.first + warp_key);
      if (work.is_edge(current.first, Shape::kKeys))
        mask_by_position(scores[r], work, warp_row + 16 * r, current.first + warp_key);
      softmax[r].template update_max<kRoundsAll>(scores[r], problem.scale.factor).apply(output[r]);
      if (kHasMasks && !kDecodes && params.dropout.seed)
        drop_scores(scores[r], softmax[r], problem, work, warp_row + 16 * r, current.first + warp_key);
    }
    if (kCopiesHoldRegisters) start(keys, key_tile, params.k, step);

    LANEWISE_UNROLL
    for (int j = 0; j < kKeyTiles; ++j) {
      FragmentA probs[kRowTiles];
      LANEWISE_UNROLL
      for (int r = 0; r < kRowTiles; ++r)
        probs[r] = to_fragment_a<T>(
            softmax[r].template exponentiate<kRoundsAll>(scores[r][j], problem.scale.factor));
      LANEWISE_UNROLL
      for (int c = 0; c < kChannelTiles; ++c) {
        const FragmentB value = value_tile.template load<FragmentB>(16 * c, warp_key + 16 * j);
        LANEWISE_UNROLL
        for (int r = 0; r < kRowTiles; ++r) multiply_add<T>(output[r][c], probs[r], value);
        if (c % 4 == 3) limit_lookahead();
      }
    }
    await(keys, key_tile);
  }

  LANEWISE_UNROLL
  for (int r = 0; r < kRowTiles; ++r) {
    write_rows<T, Shape::kKeyWarps, kIsPlain>(problem, work, partials, warp_id() * kStagingBytes,
                                              warp_row + 16 * r, softmax[r], output[r]);
  }
}

}  // namespace lanewise::attention
