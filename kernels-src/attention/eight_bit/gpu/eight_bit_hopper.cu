// Eight-bit attention on wgmma, over packed steps of keys and values.
#include "attention/eight_bit/gpu/operands.cuh"

namespace lanewise::attention {

using namespace gpu;

// An online softmax in which each step has its own maximum. Relative to the row's maximum, small
// probabilities would round to zero in e4m3, and small products would be lost in the tensor cores' 14-bit
// sums.
class StepSoftmax {
 public:
  // Turns products into probabilities, scaled so that each row's largest is 256. The factors must be
  // positive.
  LANEWISE_DEVICE void exponentiate(Accumulator (&scores)[kStepTiles], float first_factor,
                                    float second_factor) {
    float factors[2] = {first_factor, second_factor};
    float tops[2][2] = {{-kInfinity, -kInfinity}, {-kInfinity, -kInfinity}};
    for_each_value(scores, [&](float score, int, int i) {
      tops[i / 2 % 2][i % 2] = fmaxf(tops[i / 2 % 2][i % 2], score);
      return score;
    });
    bool is_coarse[2];
    LANEWISE_UNROLL
    for (int slot = 0; slot < 2; ++slot) {
      const float top = Accumulator::across_row(fmaxf(tops[slot][0], tops[slot][1]) * factors[slot], Max{});
      is_coarse[slot] = fabsf(top) > kCoarse;
      step_[slot] = {is_coarse[slot] ? fmaxf(top, -FLT_MAX) : top - 8.0f, 0.0f};
    }
    if (any_lane(is_coarse[0] || is_coarse[1])) {
      for_each_value(scores, [&](float score, int, int i) {
        const int slot = Accumulator::slot_of(i);
        return is_coarse[slot] ? rounded_product(score, factors[slot]) : score;
      });
      LANEWISE_UNROLL
      for (int slot = 0; slot < 2; ++slot) factors[slot] = is_coarse[slot] ? 1.0f : factors[slot];
    }
    for_each_value(scores, [&](float score, int, int i) {
      ExpSum& row = step_[Accumulator::slot_of(i)];
      const float prob = fast_exp2(fmaf(score, factors[Accumulator::slot_of(i)], -row.max));
      row.sum += prob;
      return prob;
    });
  }

  // Merges the step into the row's totals. `shares` gets the factor for the step's product with V.
  LANEWISE_DEVICE void take_step(Accumulator (&output)[kStepTiles], float (&shares)[2]) {
    Rescale rescale{false, {}};
    LANEWISE_UNROLL
    for (int slot = 0; slot < 2; ++slot) {
      const bool is_outgrown = step_[slot].max > rows_[slot].max + kHeadroom;
      const float max = is_outgrown ? step_[slot].max : rows_[slot].max;
      rescale.is_needed |= is_outgrown;
      rescale.factors[slot] = fast_exp2(rows_[slot].max - max);
      shares[slot] = fast_exp2(step_[slot].max - max);
      rows_[slot] = {max, rows_[slot].sum * rescale.factors[slot] + step_[slot].sum * shares[slot]};
    }
    rescale.is_needed = any_lane(rescale.is_needed);
    rescale.apply(output);
  }

  LANEWISE_DEVICE ExpSum total(int slot) const {
    return {rows_[slot].max, Accumulator::across_row(rows_[slot].sum, Sum{})};
  }

 private:
  static constexpr float kHeadroom = 8.0f;
  // Past this, the maximum's rounding error could lift a probability beyond e4m3's 448. Such a row rounds its
  // products first, and its largest probability is 1.
  static constexpr float kCoarse = 0x1p22f;

  ExpSum step_[2], rows_[2];  // Each sum covers this lane's columns alone.
};

template <class Input, bool kHasByteValues>
struct ByteAttention {
  using T = OutputOf<Input>;
  // 16-bit probabilities leave no registers for a third warpgroup.
  static constexpr int kWarps = kHasByteValues ? 12 : 8, kRows = 16 * kWarps, kThreads = kWarps * kLanes;
  // A stage is refilled one whole step after its last use, so the thread that issues the copy seldom waits.
  static constexpr int kStages = 4, kStepsAhead = kStages - 2;
  static constexpr uint32_t kStageBytes = stage_bytes(kHasByteValues), kStaging = kStages * kStageBytes;
  static constexpr uint32_t kRing = kStaging + kWarps * kStagingBytes,
                            kSharedBytes = kRing + StageRing<kStages>::kBytes;

  // The queries use the epilogue's staging buffers until the main loop ends.
  using QueryTile = KMajorTile<kRows, kByteChannels / 2>;
  static_assert(QueryTile::kBytes <= kWarps * kStagingBytes);

  // lhs(i) gives the A operand for the i-th 32 of K.
  template <class Sums, class LhsAt>
  LANEWISE_DEVICE static void start_bytes(Sums (&sums)[kStepTiles], LhsAt lhs, ByteTile tile) {
    wgmma::multiply_add_bytes<false>(sums, lhs(0), wgmma::describe(tile, 0));
    LANEWISE_UNROLL
    for (int i = 1; i < 4; ++i) wgmma::multiply_add_bytes<true>(sums, lhs(i), wgmma::describe(tile, 16 * i));
    wgmma::commit();
  }

  using Products = std::conditional_t<kIsE4M3<Input>, Accumulator, wgmma::IntegerSums>[kStepTiles];
  using Probs = FragmentA[kHasByteValues ? kStepTiles / 2 : kStepTiles];

  LANEWISE_DEVICE static void start_scores(Products& products, int warpgroup, ByteTile keys) {
    wgmma::begin();
    start_bytes(
        products, [&](int i) { return wgmma::describe(QueryTile{{kStaging}}, 16 * i, 64 * warpgroup); },
        keys);
  }

  LANEWISE_DEVICE static void finish_scores(Products& products, Accumulator (&scores)[kStepTiles]) {
    wgmma::wait<0>();
    LANEWISE_UNROLL
    for (auto& tile : products) wgmma::pin(tile);
    for_each_value(scores,
                   [&](float, int tile, int i) { return static_cast<float>(products[tile].values[i]); });
  }

  LANEWISE_DEVICE static void round_probs(const Accumulator (&scores)[kStepTiles], Probs& probs) {
    LANEWISE_UNROLL
    for (int j = 0; j < kStepTiles; ++j) {
      if constexpr (kHasByteValues) {
        const float* own = scores[j].values;
        probs[j / 2].pairs[j % 2 * 2] = pack_e4m3(own[0], own[1], own[4], own[5]);
        probs[j / 2].pairs[j % 2 * 2 + 1] = pack_e4m3(own[2], own[3], own[6], own[7]);
      } else {
        probs[j] = to_fragment_a<T>(scores[j]);
      }
    }
    wgmma::pin(probs);
  }

  LANEWISE_DEVICE static void multiply_values(Accumulator (&sums)[kStepTiles], Probs& probs,
                                              uint32_t values) {
    wgmma::begin(probs);
    if constexpr (kHasByteValues) {
      start_bytes(sums, [&](int i) { return probs[i]; }, {{values}});
    } else {
      const WideValueTile tile{{values}};
      wgmma::multiply_add<T, false>(sums, probs[0], wgmma::describe(tile, 0));
      LANEWISE_UNROLL
      for (int j = 1; j < kStepTiles; ++j)
        wgmma::multiply_add<T>(sums, probs[j], wgmma::describe(tile, 16 * j));
      wgmma::commit();
    }
    wgmma::wait<0>(sums);
  }

  LANEWISE_DEVICE static void mask_keys(Accumulator (&scores)[kStepTiles], const RowWork& work,
                                        int first_key) {
    int counts[2];
    LANEWISE_UNROLL
    for (int slot = 0; slot < 2; ++slot) {
      counts[slot] = work.visible(opaque(16 * warp_id() + Accumulator::row(slot))).end - first_key -
                     Accumulator::column(0) / 2 * kInt8BlockKeys;
    }
    for_each_value(scores, [&](float score, int tile, int i) {
      return 4 * tile + i / 4 * 2 + i % 2 < counts[Accumulator::slot_of(i)] ? score : -kInfinity;
    });
  }

  LANEWISE_DEVICE static void run(const Problem& problem, PackedSteps packed, Partials partials) {
    const AttentionParams& params = problem.params;
    const StageRing<kStages> ring{kRing};
    if (thread_id() == 0) {
      ring.initialize(1, kWarps);
      wgmma::fence_async_proxy();
    }
    sync_block();
    const RowWork work(params, problem.grid, kRows, kStepKeys);
    const int64_t head = int64_t{work.batch} * params.kv_heads + work.kv_head;
    const int64_t first_stage = head * packed.steps + work.others.begin / kStepKeys;
    const int steps = ceil_div(work.others.size(), kStepKeys);
    const auto base_of = [](uint32_t step) { return step % kStages * kStageBytes; };
    const auto fill = [&](int step) {
      if (thread_id() == 0 && step < steps) {
        ring.wait_until_empty(step);
        fill_stage(ring, step, base_of(step), packed.stages + (first_stage + step) * kStageBytes,
                   kStageBytes);
      }
      sync_warp();
    };
    pdl_wait_and_trigger();
    for (int step = 0; step < kStepsAhead; ++step) fill(step);
    const ByteQueries<Input> queries(params, work, QueryTile{{kStaging}}, 16 * warp_id());
    wgmma::fence_async_proxy();
    sync_block();

    // Without ping-pong the warpgroups fall into lockstep, and the tensor cores idle while all of them
    // exponentiate. One turn covers a step's product with V and the next step's scores.
    const PingPong<kWarps / 4> ping_pong{shuffle(warp_id(), 0) / 4};
    ping_pong.start();
    ping_pong.take();
    StepSoftmax softmax;
    Accumulator output[kStepTiles] = {};
    LANEWISE_NO_UNROLL
    for (int step = 0; step < steps; ++step) {
      const float key_scale =
          kIsE4M3<Input> ? 1.0f
                         : packed.key_scales[(first_stage + step) * kStepBlocks + Accumulator::column(0) / 2];
      ring.wait_until_full(step);
      Accumulator scores[kStepTiles], sums[kStepTiles];
      Products products;
      start_scores(products, ping_pong.own, {{base_of(step)}});
      ping_pong.pass();
      finish_scores(products, scores);
      if (const int first = work.others.begin + step * kStepKeys; work.is_edge(first, kStepKeys))
        mask_keys(scores, work, first);
      // The factor is never 0, which would make a masked score NaN. A NaN factor stays NaN.
      const auto factor = [&](int slot) { return greater(queries.factors[slot] * key_scale, FLT_MIN); };
      softmax.exponentiate(scores, factor(0), factor(1));
      Probs probs;
      round_probs(scores, probs);
      float shares[2];
      softmax.take_step(output, shares);
      fill(step + kStepsAhead);

      ping_pong.take();
      multiply_values(sums, probs, base_of(step) + ByteTile::kBytes);
      ring.mark_empty(step);
      for_each_value(output, [&](float value, int tile, int i) {
        return fmaf(sums[tile].values[i], shares[Accumulator::slot_of(i)], value);
      });
    }

    ping_pong.pass();

    if constexpr (kHasByteValues && !kIsE4M3<Input>) {
      const float* scales = packed.value_scales + head * kByteChannels;
      for_each_value(output, [&](float value, int tile, int i) {
        return value * scales[16 * tile + Accumulator::column(i)];
      });
    }
    sync_block();
    write_rows<T, 1>(problem, work, partials, kStaging + warp_id() * kStagingBytes, 16 * warp_id(), softmax,
                     output);
  }
};

template <class Input, bool kHasByteValues>
__global__ void __launch_bounds__((ByteAttention<Input, kHasByteValues>::kThreads), 1)
    eight_bit_attention_hopper(const __grid_constant__ Problem problem, PackedSteps packed,
                               Partials partials) {
#if LANEWISE_HAS_WGMMA
  ByteAttention<Input, kHasByteValues>::run(problem, packed, partials);
#endif
}

template <class Input, bool kHasByteValues>
Status pack_and_attend(const EightBitParams& eight_bit, ChannelStatistics statistics,
                       const Context& context) {
  using Attention = ByteAttention<Input, kHasByteValues>;
  const AttentionParams& params = eight_bit.attention;
  const int steps = ceil_div(params.keys, kStepKeys), gqa_group = params.query_heads / params.kv_heads;
  const int64_t heads = int64_t{params.batch} * params.kv_heads, stages = heads * steps;
  PackedSteps packed{context.scratch.allocate<uint8_t>(stages * Attention::kStageBytes), nullptr, nullptr,
                     steps};
  if (!kIsE4M3<Input>) {
    packed.key_scales = context.scratch.allocate<float>(stages * kStepBlocks + heads * kByteChannels);
    packed.value_scales = packed.key_scales + stages * kStepBlocks;
  }
  LANEWISE_TRY(launch<pack_steps<Input>>(context, 2 * stages, kTokenThreads,
                                         kPackedImage + Attention::kStageBytes - ByteTile::kBytes, eight_bit,
                                         statistics, packed));

  const int tiles = ceil_div(params.queries * gqa_group, Attention::kRows);
  const int splits =
      choose_splits(heads * tiles, context.device.sm_count, steps, kMaxSplits, /*overhead=*/3, /*merge=*/6);
  const Problem problem{params, {tiles, splits, gqa_group}, ScoreScale(params), {}};
  const Partials partials = allocate_partials(params, splits, context);
  LANEWISE_TRY((launch<eight_bit_attention_hopper<Input, kHasByteValues>>(
      context, heads * tiles * splits, Attention::kThreads, Attention::kSharedBytes, problem, packed,
      partials)));
  return merge_partials(params, partials, splits, context);
}

Status launch_hopper_eight_bit(const EightBitParams& params, ChannelStatistics statistics,
                               const Context& context) {
  return with_input_type(params, [&](auto type) {
    using Input = decltype(type);
    if constexpr (!kIsE4M3<Input>) {
      if (!params.rounds_values) return pack_and_attend<Input, false>(params, statistics, context);
    }
    return pack_and_attend<Input, true>(params, statistics, context);
  });
}

}  // namespace lanewise::attention
