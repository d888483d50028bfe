// One block's part of attention forward, for heads of over 256 channels.
//
// With one stage of keys, the barrier that awaits V also publishes the partial scores.
#pragma once

#include "attention/common/gpu/channel_parts.cuh"
#include "attention/dense/gpu/tile.cuh"

namespace lanewise::attention {

using WideTiling = Tiling<kWideChannels, Kernel::kWideHeads>;

// The query tile must be filled, but for a wait_for_copies and a barrier. kHasMasks is as in attend_tile.
template <class Kv, bool kHasMasks>
LANEWISE_DEVICE void attend_wide_tile(const Problem& problem, const RowWork& work, Partials partials) {
  constexpr int kKeys = WideTiling::kKeys, kThreads = WideTiling::kThreads;
  using Parts = ChannelParts<WideTiling::kShape.channel_warps, kKeys, kThreads / kLanes>;
  using Pipeline = KvPipeline<Kv, WideTiling, kHasMasks>;
  using T = typename KvTraits<Kv>::Operand;
  constexpr uint32_t kTrade = Pipeline::kBytes, kTradeBytes = kLanes * sizeof(Parts::Scores);
  const AttentionParams& params = problem.params;
  const Parts own{warp_id()};

  Parts::Queries queries;
  wait_for_copies<0>();
  sync_block();
  DotFactors dot_factors;
  if constexpr (kIsE4M3<Kv>) {
    dot_factors.convert_queries<Parts::kParts>(WideTiling::query_tile(), params, work, own.first_row(),
                                               own.part());
    sync_block();
  }
  own.load(queries, WideTiling::query_tile());
  sync_block();
  Pipeline kv(problem, work);
  kv.start();
  kv.await_step();

  OnlineSoftmax softmax;
  Parts::Output output = {};
  while (kv.has_step()) {
    const Step current = kv.before_scores();
    Parts::Scores scores = {};
    own.multiply_keys<Kv>(queries, kv.keys(), scores);
    own.trade<kTradeBytes>(scores, kTrade, [&] { Pipeline::kLooksAhead ? sync_block() : kv.after_scores(); });

    if constexpr (kIsE4M3<Kv>) dot_factors.apply(scores);
    if (problem.scale.needs_pass) {
      scale_scores(scores, problem.scale);
      if (kHasMasks && params.alibi.slopes) add_alibi(scores, params, work, own.first_row(), current.first);
    }
    if (current.is_mixed) mask_by_content(scores, problem, work, own.first_row(), current.first);
    if (work.is_edge(current.first, kKeys)) mask_by_position(scores, work, own.first_row(), current.first);
    softmax.update_max(scores, problem.scale.factor).apply(output[0]);
    if (kHasMasks && !kIsE4M3<Kv> && params.dropout.seed)
      drop_scores(scores, softmax, problem, work, own.first_row(), current.first);
    kv.before_values();

    Parts::Probs probs;
    LANEWISE_UNROLL
    for (int j = 0; j < Parts::kKeyTiles; ++j)
      probs[j] = to_fragment_a<T>(softmax.exponentiate(scores[j], problem.scale.factor));
    own.multiply_values<Kv>(probs, kv.values(), output);
    kv.next();
  }
  own.write<Kv>(problem, work, partials, 0, softmax, output);
}

}  // namespace lanewise::attention
