// Sampling one token from each row of logits, with temperature, top-k, top-p and min-p.
//
// A token's weight is exp((logit - max) / temperature). With exponential noise, the token with the highest
// weight / noise is a draw from the softmax, which is how torch.multinomial draws.
//
// Order the tokens by logit, and equal logits by column, both from the highest. Each filter keeps a prefix of
// that order, so nothing is sorted: draw a token, and add up the weights ahead of it. If top-p or min-p
// rejects it, it rejects all that follow too, and the same noise draws again from the tokens ahead. That
// takes about 1 + ln(1 / top_p) draws, and gives the token that filtering first would.
#pragma once

#include <cmath>

#include "arch/context.h"

namespace lanewise {

inline constexpr int kNoToken = -1;

struct SampleParams {
  Floats logits;   // [rows, columns], with columns contiguous and no alignment.
  int64_t stride;  // In elements.
  int rows, columns;

  const float*
      noise;  // [rows, columns], positive. Null asks for the argmax, and the filters are then unused.
  float inverse_temperature;
  int top_k;        // Below `columns`. 0 for none.
  float top_p;      // 1 for none.
  float min_p_gap;  // How far below the maximum min-p lets a logit lie. Infinite for none.

  int64_t* tokens;  // [rows]

  LANEWISE_INLINE Floats row_logits(int64_t row) const {
    return {logits.address(row * stride), logits.dtype};
  }
};

Status sample(const SampleParams& params, const cpu::Context& context);
Status sample(const SampleParams& params, const gpu::Context& context);

namespace sampling {

// The tokens ahead of (logit, column). With no column, all that reach the logit.
struct Prefix {
  float logit = -INFINITY;
  int column = kNoToken;

  LANEWISE_INLINE bool holds(float token_logit, int token) const {
    return (token_logit > logit) | ((token_logit == logit) & (token > column));
  }
};

struct Draw {
  int token;   // kNoToken if no ratio of weight to noise is positive.
  float mass;  // The sum of the prefix's weights. Only a row's first draw must give it.
};

// `row` has kth_logit(k), which is finite, and logit(column), draw(prefix) and mass(prefix).
template <class Row>
LANEWISE_INLINE int sample_row(const SampleParams& params, const Row& row, float max) {
  if (!(max > -INFINITY && max < INFINITY)) return kNoToken;
  const float min_p_logit = max - params.min_p_gap;
  Prefix prefix;
  if (params.top_k) prefix.logit = row.kth_logit(params.top_k);
  for (float top_p_mass = 0;;) {
    const Draw draw = row.draw(prefix);
    if (draw.token == kNoToken) return kNoToken;
    // The first token has nothing ahead of it and is always kept. Any other has a mass of 1 or more.
    if (top_p_mass == 0) top_p_mass = greater(params.top_p * draw.mass, 0.5f);
    prefix = {row.logit(draw.token), draw.token};
    if (prefix.logit < min_p_logit) {
      prefix = {min_p_logit};
    } else if (params.top_p == 1 || row.mass(prefix) < top_p_mass) {
      return draw.token;
    }
  }
}

}  // namespace sampling
}  // namespace lanewise
