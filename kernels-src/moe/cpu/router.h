// Routing on the CPU, a token at a time.
#pragma once

#include <algorithm>
#include <vector>

#include "arch/cpu/rows.h"
#include "moe/scoring.h"

namespace lanewise::cpu {

class Router {
 public:
  Router(const RouteParams& params, Isa isa)
      : params_(params),
        isa_(isa),
        logits_(params.experts),
        bias_(params.experts),
        ids_(params.top_k),
        scores_(params.top_k) {
    if (params.bias.data) widen_row(isa, params.bias, params.experts, bias_.data());
  }

  void forward(int64_t token) {
    const float divisor = score_token(token);
    for (int slot = 0; slot < params_.top_k; ++slot) {
      params_.ids[token * params_.top_k + slot] = ids_[slot];
      params_.weights[token * params_.top_k + slot] =
          ids_[slot] < 0 ? 0.0f : scores_[slot] / divisor * params_.scale;
    }
  }

  void backward(int64_t token, const float* grad_weights, void* grad_logits) {
    const float divisor = score_token(token);
    float through_divisor = 0;
    for (int slot = 0; params_.renormalize && slot < params_.top_k; ++slot) {
      if (ids_[slot] >= 0) through_divisor += grad_weights[slot] * (scores_[slot] / divisor);
    }

    grads_.assign(params_.experts, 0.0f);
    float through_softmax = 0;
    for (int slot = 0; slot < params_.top_k; ++slot) {
      const int id = ids_[slot];
      if (id < 0) continue;
      const float slope = score_slope(params_.scoring, logits_[id], scores_[slot]);
      const float grad = (grad_weights[slot] - through_divisor) * params_.scale * (slope / divisor);
      grads_[id] += grad;
      through_softmax += grad;
    }
    if (params_.scoring == Scoring::kSoftmax) {
      for (int expert = 0; expert < params_.experts; ++expert)
        grads_[expert] -= through_softmax * score(expert);
    }
    narrow_row(isa_, grads_.data(), params_.experts, params_.logits.dtype, grad_logits);
  }

 private:
  struct Candidate {
    float value;
    int index;

    bool operator<(const Candidate& other) const {
      return sort_key(value, index) < sort_key(other.value, other.index);
    }
  };

  float score(int expert) const { return score_of(params_.scoring, logits_[expert], row_); }

  // Fills ids_ and scores_, and gives what the scores are divided by.
  float score_token(int64_t token) {
    widen_row(isa_, params_.logits + token * params_.logits_stride, params_.experts, logits_.data());
    if (params_.scoring == Scoring::kSoftmax) {
      row_ = {-INFINITY, 0.0f};
      for (const float logit : logits_) row_.max = greater(row_.max, logit);
      double sum = 0;
      for (const float logit : logits_) sum += expf(logit - row_.max);
      row_.sum = static_cast<float>(sum);
    }
    if (!params_.given_ids.data) select();

    float sum = 0;
    for (int slot = 0; slot < params_.top_k; ++slot) {
      const int64_t id =
          params_.given_ids.data ? params_.given_ids[token * params_.top_k + slot] : candidates_[slot].index;
      ids_[slot] = id >= 0 && id < params_.experts ? static_cast<int>(id) : -1;
      scores_[slot] = ids_[slot] < 0 ? 0.0f : score(ids_[slot]);
      sum += scores_[slot];
    }
    return params_.renormalize ? sum + kRenormalizeEpsilon : 1.0f;
  }

  // Leaves the chosen experts at the front of candidates_.
  void select() {
    const bool ranks_logits = !params_.bias.data && params_.num_groups == 1;
    candidates_.resize(params_.experts);
    for (int expert = 0; expert < params_.experts; ++expert) {
      candidates_[expert] = {ranks_logits ? logits_[expert] : score(expert) + bias_[expert], expert};
    }
    if (params_.top_groups < params_.num_groups) keep_best_groups();
    std::partial_sort(candidates_.begin(), candidates_.begin() + params_.top_k, candidates_.end());
  }

  void keep_best_groups() {
    const int size = params_.experts / params_.num_groups;
    groups_.resize(params_.num_groups);
    for (int group = 0; group < params_.num_groups; ++group) {
      const auto best = candidates_.begin() + group * size;
      std::partial_sort(best, best + lesser(size, 2), best + size);
      groups_[group] = {size == 1 ? best[0].value : best[0].value + best[1].value, group};
    }
    std::partial_sort(groups_.begin(), groups_.begin() + params_.top_groups, groups_.end());
    kept_.clear();
    for (int i = 0; i < params_.top_groups; ++i) {
      const auto first = candidates_.begin() + groups_[i].index * size;
      kept_.insert(kept_.end(), first, first + size);
    }
    candidates_.swap(kept_);
  }

  const RouteParams& params_;
  Isa isa_;
  SoftmaxRow row_{};
  std::vector<float> logits_, bias_, grads_;  // For each expert.
  std::vector<Candidate> candidates_, groups_, kept_;
  std::vector<int> ids_;  // For each slot.
  std::vector<float> scores_;
};

}  // namespace lanewise::cpu
