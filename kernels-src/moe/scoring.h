// The router's scalar maths, shared by every backend.
#pragma once

#include <cmath>

#include "moe/params.h"
#include "select/order.h"

namespace lanewise {

inline constexpr float kRenormalizeEpsilon = 1e-20f;

// A row's largest logit, and the sum of exp(logit - max). Only softmax scoring uses it.
struct SoftmaxRow {
  float max, sum;
};

LANEWISE_INLINE float logistic(float z) { return 1.0f / (1.0f + expf(-z)); }

LANEWISE_INLINE float score_of(Scoring scoring, float logit, SoftmaxRow row) {
  if (scoring == Scoring::kSoftmax) return expf(logit - row.max) / row.sum;
  if (scoring == Scoring::kSigmoid) return logistic(logit);
  return sqrtf(logit > 20.0f ? logit : log1pf(expf(logit)));
}

// d score / d logit. Softmax has a second term, -score[i] * score[j], which its caller adds.
LANEWISE_INLINE float score_slope(Scoring scoring, float logit, float score) {
  if (scoring == Scoring::kSoftmax) return score;
  if (scoring == Scoring::kSigmoid) return score * logistic(-logit);
  return score == 0.0f ? 0.0f : 0.5f * logistic(logit) / score;
}

}  // namespace lanewise
