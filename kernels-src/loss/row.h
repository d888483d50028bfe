// The maths of one row's loss, for every backend.
//
// A bf16 logit near 20 is off by up to 1/16, and so its probability by 6%. But few logits matter, and the
// kernels recompute those in f32: the label's, and those of its "rivals". A rival is any other token with
// more than 1/30 of the probability that is not the label's. The errors that remain are many, small and
// independent.
#pragma once

#include <cmath>

#include "loss/params.h"

namespace lanewise::loss {

inline constexpr float kRivalShare = 1.0f / 30;
// Room for the label and every rival, with some to spare for rounding.
inline constexpr int kMaxRefined = 32;

// The sum of e^x over some logits is sum * e^max. An empty one has a finite max, which is safe to subtract.
struct ExpSum {
  float max = -0x1p126f, sum = 0.0f;

  LANEWISE_INLINE float relative_to(float larger_max) const { return sum * expf(max - larger_max); }

  // Subtracts some terms. The result is clamped at 0 against rounding, and a NaN stays.
  LANEWISE_INLINE ExpSum without(float terms) const { return {max, greater(sum - terms, 0.0f)}; }

  // Logits that are more than this above `max` are rivals.
  LANEWISE_INLINE float rival_margin() const { return logf(greater(sum, 1.0f) * kRivalShare); }
};

// cap * tanh(x / cap), or x where there is no cap.
struct SoftCap {
  float cap, inverse;

  // Beyond these bounds a cap changes no result, but its inverse may not be a normal number.
  LANEWISE_INLINE explicit SoftCap(float softcap)
      : cap(softcap > 0.0f ? lesser(greater(softcap, 0x1p-60f), 0x1p60f) : 0.0f),
        inverse(softcap > 0.0f ? 1.0f / cap : 0.0f) {}

  LANEWISE_INLINE explicit operator bool() const { return cap > 0.0f; }
  LANEWISE_INLINE float operator()(float x) const { return *this ? cap * tanhf(x * inverse) : x; }

  // The derivative, from the capped value.
  LANEWISE_INLINE float slope(float capped) const {
    const float ratio = capped * inverse;
    return *this ? 1.0f - ratio * ratio : 1.0f;
  }
};

// The loss and its gradient. `others` leaves out the label, so that 1 - p is a sum, and cannot cancel.
// All logits here are capped, and the gradients are with respect to those.
struct RowLoss {
  float loss;                  // Before label smoothing.
  float max, total;            // The sum of e^x over all logits is total * e^max.
  float factor, uniform_part;  // The gradient of any other logit x is factor * e^(x - max) - uniform_part.
  float label_logit, label_gradient;

  LANEWISE_INLINE RowLoss(ExpSum others, float label_logit, const CrossEntropyParams& params, int64_t row)
      : label_logit(label_logit) {
    const float gain = params.gradient_gain ? params.gradient_gain[row * params.gain_stride] : 0.0f;
    max = greater(others.max, label_logit);
    const float rest = others.relative_to(max), own = expf(label_logit - max);
    total = rest + own;
    const float log_total = logf(total), lse = max + log_total;
    const float z_slope = params.z_loss_weight * lse;
    loss = (max - label_logit) + log_total + z_slope * lse;
    factor = gain * (1 + 2 * z_slope) / total;
    uniform_part = gain * params.label_smoothing / params.vocabulary;
    label_gradient =
        gain * (2 * z_slope * own - rest) / total + (gain * params.label_smoothing - uniform_part);
  }
};

// Label smoothing and the statistics take one more reading of the row, for these sums. With d = x - max:
struct Moments {
  float plain = 0.0f;     // the sum of d over all logits,
  float weighted = 0.0f;  // and that of d * e^d.

  // e^d is 0 below this, and so d * e^d is too, even at -inf.
  static constexpr float kLowest = -120.0f;

  LANEWISE_INLINE static bool are_needed(const CrossEntropyParams& params) {
    return params.label_smoothing > 0.0f || params.statistics;
  }

  LANEWISE_INLINE static Moments of(float d) { return {d, greater(d, kLowest) * expf(d)}; }

  LANEWISE_INLINE void replace(Moments rounded, Moments exact) {
    plain += exact.plain - rounded.plain;
    weighted += exact.weighted - rounded.weighted;
  }
};

LANEWISE_INLINE void store_results(const CrossEntropyParams& params, int64_t row, float loss, float entropy,
                                   float is_top) {
  params.losses[row] = loss;
  if (!params.statistics) return;
  params.statistics[row] = entropy;
  params.statistics[params.rows + row] = is_top;
}

LANEWISE_INLINE void store_results(const CrossEntropyParams& params, int64_t row, const RowLoss& result,
                                   Moments moments, float largest_other) {
  const float above_mean = (result.label_logit - result.max) - moments.plain / params.vocabulary;
  const float smoothing = params.label_smoothing > 0.0f ? params.label_smoothing * above_mean : 0.0f;
  store_results(params, row, result.loss + smoothing, logf(result.total) - moments.weighted / result.total,
                result.label_logit > largest_other);
}

}  // namespace lanewise::loss
