#pragma once

#include "arch/context.h"

namespace lanewise {

// The cross-entropy of each row of logits = logit_scale * (hidden weight^T + bias), which the caller has
// computed, but not soft-capped.
// Rows of all three matrices start on 16-byte boundaries and can be read up to a multiple of 8 elements.
// Past `features`, hidden and weight hold zeros. Past `vocabulary`, the logits may hold anything.
struct CrossEntropyParams {
  DType dtype;
  int rows, vocabulary, features;
  void* logits;  // Overwritten with their gradient times the row's gain, unless gradient_gain is null.
  const void* hidden;
  const void* weight;
  const float* bias;                                    // [vocabulary], or null.
  int64_t logits_stride, hidden_stride, weight_stride;  // In elements.
  Indices labels;  // In range on the CPU. On a GPU, one that is not makes the row's loss and gradient NaN.
  int64_t ignore_index;
  float logit_scale, softcap, label_smoothing, z_loss_weight;  // A softcap of 0 is none.
  const float* gradient_gain;
  int gain_stride;  // 1 where each row has its own gain, and otherwise 0.
  float* losses;    // [rows]
  // [2, rows], or null: the entropy, and 1 where the label has the largest logit. 0 at ignored rows.
  float* statistics;
};

Status cross_entropy(const CrossEntropyParams& params, const cpu::Context& context);
Status cross_entropy(const CrossEntropyParams& params, const gpu::Context& context);

// values[i] *= factors[i % period], rounded once. The values are contiguous, from a 16-byte boundary, and
// the period divides their count. A single factor of 1, the usual one, touches no memory.
struct RescaleParams {
  DType dtype;
  int64_t count;
  void* values;
  const float* factors;
  int period;
};

Status rescale(const RescaleParams& params, const cpu::Context& context);
Status rescale(const RescaleParams& params, const gpu::Context& context);

}  // namespace lanewise
