// From a token's projection to its mixing weights, on the CPU.
#pragma once

#include <algorithm>
#include <cmath>

#include "hyper_connection/params.h"

namespace lanewise::cpu {

inline constexpr int kMixTokens = 12, kMixRunValues = 512;

using MixRun = float[kMixRunValues];

struct MixSums {
  float products[kMaxMixOutputs], squares;
};

// Divides each row of an n x n matrix by its sum plus eps, or each column, with the strides exchanged.
inline void normalize_along(float* square, int n, int outer_stride, int step, float eps) {
  for (float* first = square; first < square + n * outer_stride; first += outer_stride) {
    float sum = eps;
    for (int i = 0; i < n; ++i) sum += first[i * step];
    for (int i = 0; i < n; ++i) first[i * step] /= sum;
  }
}

inline void write_mix(const MixParams& params, int64_t token, const MixSums& sums) {
  const int n = params.x.streams;
  const float inverse_norm = 1.0f / std::sqrt(sums.squares / params.x.token_size() + params.norm_eps);
  const auto logit = [&](int kind, int i) {
    return sums.products[kind * n + i] * inverse_norm * params.scale[kind] + params.base[kind * n + i];
  };
  const auto sigmoid = [](float x) { return 1.0f / (1.0f + std::exp(-x)); };
  for (int i = 0; i < n; ++i) params.pre[token * n + i] = sigmoid(logit(0, i)) + params.eps;
  if (!params.comb) return;
  for (int i = 0; i < n; ++i) params.post[token * n + i] = 2.0f * sigmoid(logit(1, i));

  float* comb = params.comb + token * n * n;
  for (int i = 0; i < n * n; ++i) comb[i] = logit(2, i);
  for (float* row = comb; row < comb + n * n; row += n) {
    const float max = *std::max_element(row, row + n);
    for (int j = 0; j < n; ++j) row[j] = std::exp(row[j] - max);
  }
  normalize_along(comb, n, n, 1, 0.0f);
  for (int i = 0; i < n * n; ++i) comb[i] += params.eps;
  for (int iteration = 0; iteration < params.iterations; ++iteration) {
    if (iteration > 0) normalize_along(comb, n, n, 1, params.eps);
    normalize_along(comb, n, 1, n, params.eps);
  }
}

}  // namespace lanewise::cpu
