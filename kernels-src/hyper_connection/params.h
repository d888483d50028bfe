// Hyper-connections: a residual of several streams, each `hidden` wide, a multiple of 8. Every tensor is
// contiguous, and activations and `fn` are 16-byte aligned.
#pragma once

#include "arch/context.h"

namespace lanewise {

inline constexpr int kMaxStreams = 128;
inline constexpr int kMaxMixedStreams = 16;
inline constexpr int kMaxMixOutputs = kMaxMixedStreams * (kMaxMixedStreams + 2);
inline constexpr int64_t kMaxResidualCount = int64_t{1} << 30;  // Of tokens, and of one token's values.

struct Residual {
  DType dtype;
  const void* data;  // [tokens, streams, hidden]
  int tokens, streams, hidden;

  LANEWISE_INLINE int token_size() const { return streams * hidden; }
};

struct MixParams {
  Residual x;
  int outputs;         // Rows of fn: streams * (streams + 2), or `streams` for pre alone.
  const float* fn;     // [outputs, streams * hidden]
  const float* base;   // [outputs]
  const float* scale;  // One for each of pre, post and comb.
  int iterations;      // At least 1.
  float eps, norm_eps;

  float *pre, *post;  // [tokens, streams]
  float* comb;        // [tokens, source, destination]. It and post are null for pre alone.
};

// out = scale * sum over i of pre[i] * x[i], where gates make pre[i] = sigmoid(gates[i]) for each channel.
struct CollapseParams {
  Residual x;
  const float* pre;   // [tokens, streams], or null.
  const void* gates;  // As x, or null.
  float scale;

  void* out;  // [tokens, hidden]
};

// out[j] = post[j] * y + sum over i of comb[i, j] * x[i]
struct ExpandParams {
  Residual x;
  const void* y;      // [tokens, hidden]
  const float* post;  // [tokens, streams]
  const float* comb;  // [tokens, streams, streams], or null for the identity.

  void* out;  // As x.
};

Status hyper_connection_mix(const MixParams& params, const cpu::Context& context);
Status hyper_connection_mix(const MixParams& params, const gpu::Context& context);
Status hyper_connection_collapse(const CollapseParams& params, const cpu::Context& context);
Status hyper_connection_collapse(const CollapseParams& params, const gpu::Context& context);
Status hyper_connection_expand(const ExpandParams& params, const cpu::Context& context);
Status hyper_connection_expand(const ExpandParams& params, const gpu::Context& context);

}  // namespace lanewise
