// Sampling on the GPU, in two launches. The whole device summarizes each group of 128 columns. Then a block
// takes a row, and each of its passes reads only the groups whose maximum lies in the prefix at hand.
//
// Floats are added in a fixed order, and only counts are added atomically, so the same noise gives the same
// token.
#include <cfloat>

#include "select/gpu/row.cuh"
#include "select/sample.h"

namespace lanewise {
namespace sampling {

using namespace gpu;
using select::kMaxThreads, select::kOwnBins, select::kQuad, select::kQuadsInFlight, select::Quad, select::Row;

inline constexpr int kGroupColumns = kLanes * kQuad;
inline constexpr int kSummaryThreads = 256;
inline constexpr int kSummaryLanes = kLanes / kQuadsInFlight;  // That summarize one group.
inline constexpr int kSummaryGroups = kSummaryThreads / kSummaryLanes;
// A row's warps take turns by runs of this many groups, since a vocabulary's likely tokens are neighbours.
inline constexpr int kRunGroups = 8;

// Top-k leaves few groups to draw from, so the first kernel draws only without it.
LANEWISE_INLINE bool summaries_draw(const SampleParams& params) { return params.noise && !params.top_k; }

struct alignas(16) Summary {
  float max;  // NaN if any logit is.
  int token;  // The group's draw, or else the first column that holds its maximum.
  // With a draw: the sum of the weights, and the token's weight / noise. Both are relative to the group's
  // maximum.
  float mass, ratio;
};

// As torch.argmax orders them: NaN is highest.
LANEWISE_DEVICE uint32_t argmax_rank(float logit) { return logit != logit ? UINT32_MAX : rank_of(logit); }
LANEWISE_DEVICE float value_at_rank(uint32_t rank) { return value_of(SortKey{~rank} << 32); }

LANEWISE_DEVICE float weight_of(const SampleParams& params, float logit, float max) {
  return fast_exp2((logit - max) * (params.inverse_temperature * kLog2E));
}

// The highest positive score, at its lowest column. Each thread must offer its columns in ascending order.
template <class Score>
struct Best {
  Score score = 0;
  int column = kNoToken;

  LANEWISE_DEVICE void offer(Score other, int other_column) {
    if (other > score) *this = {other, other_column};
  }
};

template <int kWidth = kLanes, class Score>
LANEWISE_DEVICE Best<Score> combine_lanes(Best<Score> own) {
  const Score score = reduce_lanes<kWidth>(own.score, Max{});
  const uint32_t complement = own.score == score ? ~own.column : 0;
  return {score, static_cast<int>(~reduce_lanes<kWidth>(complement, Max{}))};
}

template <int kWidth = kLanes>
LANEWISE_DEVICE float combine_lanes(float mass) {
  return reduce_lanes<kWidth>(mass, Sum{});
}

LANEWISE_DEVICE Row logits_of(const SampleParams& params, int64_t row) {
  return {params.row_logits(row), params.columns};
}

LANEWISE_DEVICE Row noise_of(const SampleParams& params, int64_t row) {
  return {{params.noise + row * params.columns, DType::kF32}, params.columns};
}

// Columns past the end become -inf.
LANEWISE_DEVICE void mask_tail(Quad& logits, int start, int columns) {
  if (start <= columns - kQuad) return;
  LANEWISE_UNROLL
  for (int i = 0; i < kQuad; ++i) {
    if (start + i >= columns) logits.values[i] = -kInfinity;
  }
}

__global__ void __launch_bounds__(kSummaryThreads)
    sample_summaries(SampleParams params, int groups, Summary* summaries) {
  const uint32_t parts = ceil_div(groups, kSummaryGroups), row = blockIdx.x / parts;
  const int group = blockIdx.x % parts * kSummaryGroups + thread_id() / kSummaryLanes;
  int starts[kQuadsInFlight];
  LANEWISE_UNROLL
  for (int i = 0; i < kQuadsInFlight; ++i)
    starts[i] = group * kGroupColumns + (i * kSummaryLanes + thread_id() % kSummaryLanes) * kQuad;
  pdl_wait_and_trigger();
  Quad logits[kQuadsInFlight], noise[kQuadsInFlight] = {};
  if (summaries_draw(params)) noise_of(params, row).load(starts, noise);
  logits_of(params, row).load(starts, logits);

  Best<uint32_t> argmax;
  LANEWISE_UNROLL
  for (int i = 0; i < kQuadsInFlight; ++i) {
    mask_tail(logits[i], starts[i], params.columns);
    LANEWISE_UNROLL
    for (int j = 0; j < kQuad; ++j) argmax.offer(argmax_rank(logits[i].values[j]), starts[i] + j);
  }
  argmax = combine_lanes<kSummaryLanes>(argmax);
  Summary summary{value_at_rank(argmax.score), argmax.column, 0, 0};

  if (summaries_draw(params)) {
    const float finite_max = fmaxf(summary.max, -FLT_MAX);
    Best<float> draw;
    LANEWISE_UNROLL
    for (int i = 0; i < kQuadsInFlight * kQuad; ++i) {
      const float weight = weight_of(params, logits[i / kQuad].values[i % kQuad], finite_max);
      summary.mass += weight;
      draw.offer(weight * fast_reciprocal(noise[i / kQuad].values[i % kQuad]), starts[i / kQuad] + i % kQuad);
    }
    draw = combine_lanes<kSummaryLanes>(draw);
    summary = {summary.max, draw.column, combine_lanes<kSummaryLanes>(summary.mass), draw.score};
  }
  if (thread_id() % kSummaryLanes == 0 && group < groups) summaries[int64_t{row} * groups + group] = summary;
}

// The head of shared memory. A histogram follows it.
struct alignas(16) Exchange {
  uint64_t warp_results[kLanes];
  uint32_t bin, before_bin, through_bin;  // Where the k-th value fell, and how many values lie up to there.
};

using OwnBins = AlignedArray<uint32_t, kOwnBins>;

// A row as sample_row wants it. The whole block makes each call, and every thread gets its result.
class BlockRow {
 public:
  LANEWISE_DEVICE BlockRow(const SampleParams& params, int groups, const Summary* summaries)
      : params_(params), groups_(groups), summaries_(summaries + int64_t{blockIdx.x} * groups) {
    Best<uint32_t> argmax;
    for_each_summary([&](Summary summary) { argmax.offer(argmax_rank(summary.max), summary.token); });
    argmax_ = combine_block(argmax);
  }

  LANEWISE_DEVICE float max() const { return value_at_rank(argmax_.score); }
  LANEWISE_DEVICE int argmax() const { return argmax_.column; }  // Unless the summaries draw.
  LANEWISE_DEVICE float logit(int column) const { return load_float(params_.row_logits(blockIdx.x), column); }

  // k groups have a maximum that reaches the first bound, so the k-th logit does, and the rest are not read.
  LANEWISE_DEVICE float kth_logit(uint32_t k) const {
    const float bound = radix_select(k, k + k / 4, -FLT_MAX, [&](auto count) {
      for_each_summary([&](Summary summary) { count(summary.max); });
    });
    return radix_select(k, k, bound, [&](auto count) {
      for_each_token<false>([&](Summary summary) { return summary.max >= bound; },
                            [&](float logit, int, float) { count(logit); });
    });
  }

  LANEWISE_DEVICE Draw draw(Prefix prefix) const {
    const bool is_whole_row = prefix.logit == -kInfinity;
    Best<float> best;
    float mass = 0;
    if (summaries_draw(params_)) {
      for_each_summary([&](Summary summary) {
        mass += weight(summary.max) * summary.mass;
        const float ratio = weight(summary.max) * summary.ratio;
        if (ratio > best.score && (is_whole_row || prefix.holds(logit(summary.token), summary.token)))
          best = {ratio, summary.token};
      });
      best = combine_block(best);
      if (is_whole_row) return {best.column, combine_block(mass)};
    }
    // A group whose own draw lost to the best so far has no token that can win.
    const auto may_win = [&, ratio = best.score](Summary summary) {
      return summary.max >= prefix.logit &&
             (!summaries_draw(params_) || weight(summary.max) * summary.ratio > ratio);
    };
    for_each_token<true>(may_win, [&](float logit, int column, float noise) {
      const float own = weight_within(prefix, logit, column);
      mass += own;
      best.offer(own * fast_reciprocal(noise), column);
    });
    return {combine_block(best).column, combine_block(mass)};
  }

  LANEWISE_DEVICE float mass(Prefix prefix) const {
    float mass = 0;
    for_each_token<false>(
        [&](Summary summary) { return summary.max >= prefix.logit; },
        [&](float logit, int column, float) { mass += weight_within(prefix, logit, column); });
    return combine_block(mass);
  }

 private:
  LANEWISE_DEVICE static Exchange& exchange() { return *shared_at<Exchange>(0); }
  LANEWISE_DEVICE static int warps() { return blockDim.x / kLanes; }

  template <class Value>
  LANEWISE_DEVICE static Value combine_block(Value value) {
    Value* warp_results = shared_at<Value>(offsetof(Exchange, warp_results));
    value = combine_lanes(value);
    if (lane_id() == 0) warp_results[warp_id()] = value;
    sync_block();
    value = lane_id() < warps() ? warp_results[lane_id()] : Value{};
    sync_block();
    return combine_lanes(value);
  }

  LANEWISE_DEVICE float weight(float logit) const { return weight_of(params_, logit, max()); }

  LANEWISE_DEVICE float weight_within(Prefix prefix, float logit, int column) const {
    const float own = weight(logit);  // For every token, which costs less than a branch.
    return prefix.holds(logit, column) ? own : 0.0f;
  }

  template <class Visit>
  LANEWISE_DEVICE void for_each_summary(Visit visit) const {
    LANEWISE_NO_UNROLL
    for (int group = thread_id(); group < groups_; group += blockDim.x) visit(summaries_[group]);
  }

  // Calls visit(logit, column, noise) for the groups that are wanted. Each lane tests one group's summary,
  // and then the warp reads the groups that pass.
  template <bool kReadsNoise, class IsWanted, class Visit>
  LANEWISE_DEVICE void for_each_token(IsWanted is_wanted, Visit visit) const {
    LANEWISE_NO_UNROLL
    for (int first = warp_id() * kRunGroups; first < groups_; first += blockDim.x) {
      const auto group_of = [&](uint32_t lane) -> int {
        return first + lane / kRunGroups * kRunGroups * warps() + lane % kRunGroups;
      };
      const int own = group_of(lane_id());
      LANEWISE_NO_UNROLL
      for (uint32_t lanes = ballot(own < groups_ && is_wanted(summaries_[own])); lanes;) {
        int starts[kQuadsInFlight];
        LANEWISE_UNROLL
        for (int i = 0; i < kQuadsInFlight; ++i, lanes &= lanes - 1)
          starts[i] =
              lanes ? group_of(__ffs(lanes) - 1) * kGroupColumns + lane_id() * kQuad : params_.columns;
        Quad logits[kQuadsInFlight], noise[kQuadsInFlight] = {};
        if constexpr (kReadsNoise) noise_of(params_, blockIdx.x).load(starts, noise);
        logits_of(params_, blockIdx.x).load(starts, logits);
        LANEWISE_UNROLL
        for (int i = 0; i < kQuadsInFlight; ++i) {
          if (starts[i] >= params_.columns) break;
          mask_tail(logits[i], starts[i], params_.columns);
          LANEWISE_UNROLL
          for (int j = 0; j < kQuad; ++j) visit(logits[i].values[j], starts[i] + j, noise[i].values[j]);
        }
      }
    }
  }

  // A bound that from k to `most` of the values reach, or more if the k-th has ties. It is `floor` if fewer
  // than k reach that. Each pass settles the next bits of the bound's distance from the maximum, in ranks.
  template <class ForEachValue>
  LANEWISE_DEVICE float radix_select(uint32_t k, uint32_t most, float floor,
                                     ForEachValue for_each_value) const {
    uint32_t* bins = shared_at<uint32_t>(sizeof(Exchange));
    OwnBins& own_bins = shared_at<OwnBins>(sizeof(Exchange))[thread_id()];
    const int bin_bits = 31 - __clz(blockDim.x * kOwnBins);
    const uint32_t top = argmax_.score, span = top - rank_of(floor);
    uint32_t distance = 0, before_bin = 0;
    int shift = 32 - __clz(span);
    while (shift > 0) {
      const int bits = lesser(bin_bits, shift);
      shift -= bits;
      own_bins = {};
      sync_block();
      for_each_value([&](float value) {
        if (value < floor) return;
        const uint32_t bin = (top - rank_of(value) - distance) >> shift;
        if (bin < 1u << bits) atomicAdd(bins + bin, 1u);
      });
      if (thread_id() == 0) exchange().through_bin = 0;
      sync_block();

      const OwnBins counts = own_bins;
      uint32_t own = 0;
      LANEWISE_UNROLL
      for (const uint32_t count : counts.values) own += count;
      uint32_t before = before_bin + sum_before(own, shared_at<uint32_t>(offsetof(Exchange, warp_results)));
      LANEWISE_UNROLL
      for (int i = 0; i < kOwnBins; before += counts.values[i++]) {
        if (before >= k || before + counts.values[i] < k) continue;
        exchange().bin = thread_id() * kOwnBins + i;
        exchange().before_bin = before;
        exchange().through_bin = before + counts.values[i];
      }
      sync_block();
      if (exchange().through_bin == 0) return floor;
      distance += exchange().bin << shift;
      before_bin = exchange().before_bin;
      if (exchange().through_bin <= most) break;
    }
    return value_at_rank(top - lesser(distance + ((1u << shift) - 1), span));
  }

  const SampleParams& params_;
  int groups_;
  const Summary* summaries_;
  Best<uint32_t> argmax_;
};

__global__ void __launch_bounds__(kMaxThreads)
    sample_rows(SampleParams params, int groups, Summary* summaries) {
  pdl_wait_and_trigger();
  const BlockRow row(params, groups, summaries);
  const int token = params.noise ? sample_row(params, row, row.max()) : row.argmax();
  if (thread_id() == 0) params.tokens[blockIdx.x] = token;
}

}  // namespace sampling

Status sample(const SampleParams& params, const gpu::Context& context) {
  using namespace sampling;
  const int groups = ceil_div(params.columns, kGroupColumns);
  Summary* summaries = context.scratch.allocate<Summary>(int64_t{params.rows} * groups);
  const int64_t blocks = int64_t{params.rows} * ceil_div(groups, kSummaryGroups);
  LANEWISE_TRY(launch<sample_summaries>(context, blocks, kSummaryThreads, 0, params, groups, summaries));

  int threads = 2 * kLanes;  // A power of two, with a warp for each run of groups if there can be.
  while (threads < lesser(ceil_div(groups, kRunGroups) * kLanes, kMaxThreads)) threads *= 2;
  const int shared_bytes = sizeof(Exchange) + threads * sizeof(OwnBins);
  return launch<sample_rows>(context, params.rows, threads, shared_bytes, params, groups, summaries);
}

}  // namespace lanewise
