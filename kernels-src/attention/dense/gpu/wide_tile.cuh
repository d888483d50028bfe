// One block's part of attention forward, for heads of over 256 channels.
//
// The copies overlap as in tile.cuh. The barrier that awaits V also publishes the partial scores, so the
// trade needs none of its own.
#pragma once

#include "attention/common/gpu/channel_parts.cuh"
#include "attention/dense/gpu/tile.cuh"

namespace lanewise::attention {

using WideTiling = Tiling<kWideChannels, Kernel::kWideHeads>;

// The query tile must be filled, but for a wait_for_copies and a barrier. kHasMasks is as in attend_tile.
template <class T, bool kHasMasks>
LANEWISE_DEVICE void attend_wide_tile(const Problem& problem, const RowWork& work, Partials partials) {
  constexpr int kKeys = WideTiling::kKeys, kThreads = WideTiling::kThreads;
  using Parts = ChannelParts<WideTiling::kShape.channel_warps, kKeys, kThreads / kLanes>;
  using KeyTile = KMajorTile<kKeys, kWideChannels>;
  constexpr uint32_t kTrade = 2 * KeyTile::kBytes, kTradeBytes = kLanes * sizeof(Parts::Scores);
  const AttentionParams& params = problem.params;
  const Parts own{warp_id()};
  const KeyTile key_tile{{0}};
  const Parts::ValueTile value_tile{{KeyTile::kBytes}};
  TileCopy<KeyTile, kThreads> keys;
  TileCopy<Parts::ValueTile, kThreads> values;
  const auto start = [&](auto& copy, auto tile, const HeadRows& tensor, Step step) {
    StepKeys<kKeys, !kHasMasks>(problem, work, step).start(copy, tile, tensor);
    commit_copies();
  };

  Parts::Queries queries;
  wait_for_copies<0>();
  sync_block();
  own.load(queries, WideTiling::query_tile());
  sync_block();
  Steps<RowWork, kKeys, kHasMasks> steps(work, problem.map);
  Step step = steps.take();
  start(keys, key_tile, params.k, step);
  await(keys, key_tile);

  OnlineSoftmax softmax;
  Parts::Output output = {};
  while (steps.has(step)) {
    start(values, value_tile, params.v, step);
    Parts::Scores scores = {};
    own.multiply_keys<T>(queries, key_tile, scores);
    const Step current = step;
    own.trade<kTradeBytes>(scores, kTrade, [&] {
      await(values, value_tile);
      step = steps.take();
      if (!kCopiesHoldRegisters) start(keys, key_tile, params.k, step);
    });

    if (problem.scale.needs_pass) {
      scale_scores(scores, problem.scale);
      if (kHasMasks && params.alibi.slopes) add_alibi(scores, params, work, own.first_row(), current.first);
    }
    if (current.is_mixed) mask_by_content(scores, problem, work, own.first_row(), current.first);
    if (work.is_edge(current.first, kKeys)) mask_by_position(scores, work, own.first_row(), current.first);
    softmax.update_max(scores, problem.scale.factor).apply(output[0]);
    if (kHasMasks && params.dropout.seed)
      drop_scores(scores, softmax, problem, work, own.first_row(), current.first);
    if (kCopiesHoldRegisters) start(keys, key_tile, params.k, step);

    Parts::Probs probs;
    LANEWISE_UNROLL
    for (int j = 0; j < Parts::kKeyTiles; ++j)
      probs[j] = to_fragment_a<T>(softmax.exponentiate(scores[j], problem.scale.factor));
    own.multiply_values<T>(probs, value_tile, output);
    await(keys, key_tile);
  }
  own.write<T>(problem, work, partials, 0, softmax, output);
}

}  // namespace lanewise::attention
