// One block's part of attention forward, on the portable path.
#pragma once

#include "attention/choose.h"
#include "attention/common/gpu/alibi.cuh"
#include "attention/common/gpu/dropout.cuh"
#include "attention/common/gpu/epilogue.cuh"
#include "attention/dense/gpu/e4m3_queries.cuh"
#include "attention/dense/gpu/kv_pipeline.cuh"

namespace lanewise::attention {

using namespace gpu;

template <int kChannelCount, Kernel kKernel>
struct Tiling {
  static constexpr int kChannels = kChannelCount;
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

// Kv is the format of the keys and values. fill_queries() starts to fill the query tile. Without kHasMasks
// there are no masks, documents, pages, ALiBi or dropout.
template <class Kv, int kChannels, Kernel kKernel, bool kHasMasks, class FillQueries>
LANEWISE_DEVICE void attend_tile(const Problem& problem, const RowWork& work, Partials partials,
                                 FillQueries fill_queries) {
  using T = typename KvTraits<Kv>::Operand;
  using Shape = Tiling<kChannels, kKernel>;
  constexpr int kRowTiles = Shape::kRowTiles, kKeyTiles = Shape::kKeyTiles, kChannelTiles = kChannels / 16;
  constexpr bool kIsPlain = kKernel == Kernel::kPlainRows, kDecodes = kKernel == Kernel::kFewRows;
  const AttentionParams& params = problem.params;
  // The shuffle tells the compiler that the value is warp-uniform, which frees registers.
  const int warp_row =
      Shape::kKeyWarps > 1 ? 0 : (kIsPlain ? shuffle(warp_id(), 0) : warp_id()) * 16 * kRowTiles;
  const int warp_key = Shape::kKeyWarps > 1 ? warp_id() * 16 * kKeyTiles : 0;

  const auto query_tile = Shape::query_tile();

  FragmentA queries[kRowTiles][kChannelTiles];
  // Moving the base to the warp's rows makes each fragment's offset a constant.
  const int moved_rows = kIsE4M3<Kv> ? warp_row : 0;
  const decltype(query_tile) own_queries{
      {query_tile.base + moved_rows * query_tile.kPanelVectors * kVectorBytes}};
  const auto load_queries = [&](int c) {
    LANEWISE_UNROLL
    for (int r = 0; r < kRowTiles; ++r)
      queries[r][c] = own_queries.template load<FragmentA>(warp_row - moved_rows + 16 * r, 16 * c);
  };
  constexpr bool kConvertsQueries = kIsE4M3<Kv> && !kIsPlain;  // The plain kernel's are e4m3 too.
  DotFactors dot_factors;
  const auto convert_queries = [&] {
    dot_factors.convert_queries<Shape::kKeyWarps>(query_tile, params, work, warp_row,
                                                  warp_id() % Shape::kKeyWarps);
  };
  fill_queries();
  if constexpr (Shape::kQueriesInRegisters) {
    wait_for_copies<0>();
    sync_block();
    if constexpr (kConvertsQueries) {
      convert_queries();
      sync_block();
    }
    LANEWISE_UNROLL
    for (int c = 0; c < kChannelTiles; ++c) load_queries(c);
    sync_block();
  }
  KvPipeline<Kv, Shape, kHasMasks> kv(problem, work);
  kv.start();
  if constexpr (kConvertsQueries && !Shape::kQueriesInRegisters) {
    wait_for_copies<KvTraits<Kv>::kStages>();
    sync_block();
    convert_queries();
  }
  kv.await_step();

  constexpr bool kIsBounded = kIsPlain && kIsE4M3<Kv>;
  // Both leave out the test for large rows, for which the second has no register to spare.
  constexpr bool kRoundsAll = kIsBounded || (kIsPlain && kChannels == 128);
  OnlineSoftmax softmax[kRowTiles];
  Accumulator output[kRowTiles][kChannelTiles] = {};
  while (kv.has_step()) {
    const Step current = kv.before_scores();
    Accumulator scores[kRowTiles][kKeyTiles] = {};
    LANEWISE_UNROLL
    for (int c = 0; c < kChannelTiles; ++c) {
      if constexpr (!Shape::kQueriesInRegisters) load_queries(c);
      LANEWISE_UNROLL
      for (int j = 0; j < kKeyTiles; ++j) {
        const FragmentB key = kv.keys().template load<FragmentB>(warp_key + 16 * j, 16 * c);
        LANEWISE_UNROLL
        for (int r = 0; r < kRowTiles; ++r) multiply_add<T>(scores[r][j], queries[r][c], key);
      }
      limit_lookahead();
    }
    kv.after_scores();

    LANEWISE_UNROLL
    for (int r = 0; r < kRowTiles; ++r) {
      if constexpr (kConvertsQueries) dot_factors.apply(scores[r]);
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
      if (kHasMasks && !kDecodes && !kIsE4M3<Kv> && params.dropout.seed)
        drop_scores(scores[r], softmax[r], problem, work, warp_row + 16 * r, current.first + warp_key);
    }
    kv.before_values();

    LANEWISE_UNROLL
    for (int j = 0; j < kKeyTiles; ++j) {
      FragmentA probs[kRowTiles];
      LANEWISE_UNROLL
      for (int r = 0; r < kRowTiles; ++r)
        probs[r] = to_fragment_a<T>(
            softmax[r].template exponentiate<kRoundsAll, kIsBounded>(scores[r][j], problem.scale.factor));
      LANEWISE_UNROLL
      for (int c = 0; c < kChannelTiles; ++c) {
        const FragmentB value = kv.values().template load<FragmentB>(16 * c, warp_key + 16 * j);
        LANEWISE_UNROLL
        for (int r = 0; r < kRowTiles; ++r) multiply_add<T>(output[r][c], probs[r], value);
        if (c % 4 == 3) limit_lookahead();
      }
    }
    kv.next();
  }

  LANEWISE_UNROLL
  for (int r = 0; r < kRowTiles; ++r) {
    write_rows<Kv, Shape::kKeyWarps, kIsPlain>(problem, work, partials, warp_id() * kStagingBytes,
                                               warp_row + 16 * r, softmax[r], output[r]);
  }
}

}  // namespace lanewise::attention
