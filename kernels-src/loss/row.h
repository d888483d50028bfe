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

// The loss and its gradient. `others` leaves out the label, so that 1 - p is a sum, and cannot cancel.
struct RowLoss {
  float loss;
  float max, factor;  // The gradient of any other logit x is factor * e^(x - max).
  float label_gradient;

  LANEWISE_INLINE RowLoss(ExpSum others, float label_logit, const CrossEntropyParams& params) {
    const float gain = params.gradient_gain ? *params.gradient_gain : 0.0f;
    max = greater(others.max, label_logit);
    const float rest = others.relative_to(max), own = expf(label_logit - max), total = rest + own;
    const float log_total = logf(total), lse = max + log_total;
    const float z_slope = params.z_loss_weight * lse;
    loss = (max - label_logit) + log_total + z_slope * lse;
    factor = gain * (1 + 2 * z_slope) / total;
    label_gradient = gain * (2 * z_slope * own - rest) / total;
  }
};

}  // namespace lanewise::loss
