// The router on the GPU. A block is one warp, and takes one token.
#include "arch/gpu.cuh"
#include "moe/scoring.h"

namespace lanewise {
namespace moe {

using namespace gpu;

// One token's logits and scores.
class Scores {
 public:
  LANEWISE_DEVICE explicit Scores(const RouteParams& params)
      : params_(params), start_(blockIdx.x * params.logits_stride) {
    if (params.scoring != Scoring::kSoftmax) return;
    float max = -kInfinity, sum = 0.0f;
    for (int expert = lane_id(); expert < params.experts; expert += kLanes) max = fmaxf(max, logit(expert));
    max = reduce_lanes(max, Max{});
    for (int expert = lane_id(); expert < params.experts; expert += kLanes) sum += expf(logit(expert) - max);
    row_ = {max, reduce_lanes(sum, Sum{})};
  }

  LANEWISE_DEVICE float logit(int expert) const { return load_float(params_.logits, start_ + expert); }
  LANEWISE_DEVICE float operator[](int expert) const {
    return score_of(params_.scoring, logit(expert), row_);
  }

  LANEWISE_DEVICE float biased(int expert) const {
    return (*this)[expert] + (params_.bias.data ? load_float(params_.bias, expert) : 0.0f);
  }

 private:
  const RouteParams& params_;
  int64_t start_;
  SoftmaxRow row_{};
};

// Returns the index of the highest rank, the lowest index among equals, and sets that rank to 0. Only lane l
// touches ranks l, l + 32 and so on.
LANEWISE_DEVICE int take_best(uint32_t* ranks, int count) {
  uint32_t best = 0, best_index = 0;
  for (int i = lane_id(); i < count; i += kLanes) {
    if (ranks[i] > best) best = ranks[i], best_index = i;
  }
  const uint32_t top = reduce_lanes(best, Max{});
  const uint32_t index = ~reduce_lanes(best == top ? ~best_index : 0u, Max{});
  if (index % kLanes == static_cast<uint32_t>(lane_id())) ranks[index] = 0;
  return index;
}

// Sets the rank to 0 for every expert outside the best top_groups groups.
LANEWISE_DEVICE void keep_best_groups(const RouteParams& params, const Scores& scores, uint32_t* ranks) {
  uint32_t* group_ranks = ranks + params.experts;
  const int size = params.experts / params.num_groups;
  for (int group = lane_id(); group < params.num_groups; group += kLanes) {
    int best = group * size, second = -1;
    for (int expert = best + 1; expert < (group + 1) * size; ++expert) {
      if (ranks[expert] > ranks[best]) {
        second = best;
        best = expert;
      } else if (second < 0 || ranks[expert] > ranks[second]) {
        second = expert;
      }
    }
    group_ranks[group] = rank_of(scores.biased(best) + (second < 0 ? 0.0f : scores.biased(second)));
  }
  for (int i = 0; i < params.top_groups; ++i) take_best(group_ranks, params.num_groups);
  sync_warp();
  for (int expert = lane_id(); expert < params.experts; expert += kLanes) {
    if (group_ranks[expert / size] != 0) ranks[expert] = 0;
  }
}

LANEWISE_DEVICE int given_id(const RouteParams& params, int slot) {
  const int64_t id = params.given_ids[int64_t{blockIdx.x} * params.top_k + slot];
  return id >= 0 && id < params.experts ? static_cast<int>(id) : -1;
}

__global__ void __launch_bounds__(kLanes) route_tokens(RouteParams params) {
  pdl_wait_and_trigger();
  const Scores scores(params);
  // Lane l alone touches slots l, l + 32 and so on.
  int32_t* ids = params.ids + int64_t{blockIdx.x} * params.top_k;
  float* weights = params.weights + int64_t{blockIdx.x} * params.top_k;

  uint32_t* ranks = shared_at<uint32_t>(0);
  if (!params.given_ids.data) {
    const bool ranks_logits = !params.bias.data && params.num_groups == 1;
    for (int expert = lane_id(); expert < params.experts; expert += kLanes) {
      ranks[expert] = rank_of(ranks_logits ? scores.logit(expert) : scores.biased(expert));
    }
    sync_warp();
    if (params.num_groups > 1) keep_best_groups(params, scores, ranks);
  }

  float sum = 0.0f;
  for (int first = 0; first < params.top_k; first += kLanes) {
    const int slot = first + lane_id(), count = lesser(params.top_k - first, kLanes);
    int id = -1;
    for (int i = 0; !params.given_ids.data && i < count; ++i) {
      const int best = take_best(ranks, params.experts);
      if (i == lane_id()) id = best;
    }
    if (slot >= params.top_k) continue;
    if (params.given_ids.data) id = given_id(params, slot);
    ids[slot] = id;
    sum += weights[slot] = id < 0 ? 0.0f : scores[id];
  }
  sum = reduce_lanes(sum, Sum{});
  const float divisor = params.renormalize ? sum + kRenormalizeEpsilon : 1.0f;
  for (int slot = lane_id(); slot < params.top_k; slot += kLanes) {
    if (ids[slot] >= 0) weights[slot] = weights[slot] / divisor * params.scale;
  }
}

__global__ void __launch_bounds__(kLanes) route_tokens_backward(RouteBackwardParams backward) {
  pdl_wait_and_trigger();
  const RouteParams& params = backward.route;
  const Scores scores(params);
  const float* grad_weights = backward.grad_weights + int64_t{blockIdx.x} * params.top_k;

  float sum = 0.0f, along = 0.0f;  // Of the chosen scores, and of each times its weight's gradient.
  for (int slot = lane_id(); slot < params.top_k; slot += kLanes) {
    const int id = given_id(params, slot);
    if (id < 0) continue;
    sum += scores[id];
    along += scores[id] * grad_weights[slot];
  }
  sum = reduce_lanes(sum, Sum{});
  along = reduce_lanes(along, Sum{});
  const float divisor = params.renormalize ? sum + kRenormalizeEpsilon : 1.0f;
  const float mean = params.renormalize ? along / divisor : 0.0f;
  // The term that softmax's gradient subtracts for every logit. With renormalizing, all of it cancels but the
  // epsilon's share.
  const float common = params.scoring != Scoring::kSoftmax ? 0.0f
                       : params.renormalize                ? mean * kRenormalizeEpsilon
                                                           : along;

  for (int expert = lane_id(); expert < params.experts; expert += kLanes) {
    float grad_score = -common;
    for (int slot = 0; slot < params.top_k; ++slot) {
      if (given_id(params, slot) == expert) grad_score += grad_weights[slot] - mean;
    }
    const float slope = score_slope(params.scoring, scores.logit(expert), scores[expert]);
    store_float(backward.grad_logits, params.logits.dtype, int64_t{blockIdx.x} * params.experts + expert,
                grad_score == 0.0f ? 0.0f : slope / divisor * grad_score * params.scale);
  }
}

}  // namespace moe

Status route(const RouteParams& params, const gpu::Context& context) {
  const int shared_bytes = (params.experts + params.num_groups) * sizeof(uint32_t);
  return gpu::launch<moe::route_tokens>(context, params.tokens, gpu::kLanes, shared_bytes, params);
}

Status route_backward(const RouteBackwardParams& params, const gpu::Context& context) {
  return gpu::launch<moe::route_tokens_backward>(context, params.route.tokens, gpu::kLanes, 0, params);
}

}  // namespace lanewise
