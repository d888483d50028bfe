// The gated delta rule, and the layer around it in Qwen3.5 and Qwen3-Next.
#pragma once

#include "arch/context.h"

namespace lanewise {

inline constexpr int kMaxDeltaKeySize = 256, kMaxDeltaValueSize = 512, kMaxDeltaHeads = 1024;
inline constexpr int kMaxDeltaTokens = 1 << 30;
inline constexpr int kMaxNetHeadSize = 128, kMaxNetStepTokens = 8, kConvWidth = 4;
inline constexpr float kL2NormEpsilon = 1e-6f;

// [batch, tokens, heads, channels], with contiguous channels. Strides are in elements.
struct TokenHeads {
  const void* data;
  int64_t batch_stride, token_stride, head_stride;

  LANEWISE_INLINE int64_t start(int batch, int token, int head) const {
    return batch * batch_stride + token * token_stride + head * head_stride;
  }
};

struct DeltaShape {
  DType dtype;
  int sequences, tokens;  // `tokens` counts a batch entry's, or all the packed ones. It may be 0.
  int key_heads, value_heads;
  int group;                 // Value heads to a key head.
  int key_size, value_size;  // Multiples of 8.

  // Where a head's [key_size, value_size] matrix starts in a state tensor.
  LANEWISE_INLINE int64_t state_start(int sequence, int head) const {
    return (int64_t{sequence} * value_heads + head) * key_size * value_size;
  }

  // The index of a head in a contiguous [batch, tokens, value_heads].
  LANEWISE_INLINE int64_t head_index(int batch, int token, int head) const {
    return (int64_t{batch} * tokens + token) * value_heads + head;
  }
};

struct TokenSpan {
  int batch, begin, end;
};

// For each token: S = exp(g) S; S += outer(k, beta (v - k S)); out = scale q S.
struct DeltaRuleParams : DeltaShape {
  TokenHeads q, k, v;  // Their rows start on 16-byte boundaries.
  Floats g, beta;      // [batch, tokens, value_heads], contiguous.
  float scale;
  bool normalizes;  // Whether q and k are divided by their L2 norms first.
  Indices offsets;  // [sequences + 1], if the sequences are packed.
  // Both are contiguous and 16-byte aligned. Either may be null.
  const float* initial_state;
  float* final_state;
  void* out;  // [batch, tokens, value_heads, value_size], contiguous.

  LANEWISE_INLINE int offset(int sequence) const {
    return static_cast<int>(clamped<int64_t>(offsets[sequence], 0, tokens));
  }

  LANEWISE_INLINE TokenSpan span(int sequence) const {
    if (!offsets.data) return {sequence, 0, tokens};
    const int begin = offset(sequence);
    return {0, begin, greater(begin, offset(sequence + 1))};
  }
};

// Contiguous, and 16-byte aligned.
struct NetStates {
  void* conv;  // [batch, channels, kConvWidth]: the latest inputs, oldest first.
  float* rule;
};

// All that lies between a layer's input projections and its output projection:
//
//     q, k, v = silu(causal convolution of q, k and v)
//     x = the delta rule, with L2 norms, g = -exp(a_log) softplus(a + dt_bias) and beta = sigmoid(b)
//     out = x / sqrt(mean(x^2) + epsilon) * norm_weight * silu(z), over each head
struct DeltaNetParams : DeltaShape {
  // A head here is a key head: v, z, a and b hold its value heads side by side. The rows of q, k, v and z
  // start on 16-byte boundaries.
  TokenHeads q, k, v, z, a, b;
  const void* conv_weight;  // [channels, kConvWidth], in the activations' dtype. 16-byte aligned on a GPU.
  Floats a_log, dt_bias, norm_weight;
  float epsilon, scale;
  NetStates before, after;  // Apart in memory. A null state before is zeros.
  // Or, for a step that a graph replays: the addresses of two of each state, side by side, and a count whose
  // parity says which come before. The step can then follow a cache that moves, and be repeated or dropped.
  // An address of 0, as in a table that is not filled yet, reads as zeros and drops what is written.
  const int64_t *place, *length;
  int64_t conv_bytes, rule_bytes;  // Of one state.
  void* out;                       // [batch, tokens, value_heads, value_size], contiguous.

  // The convolution's channels are q's, then k's, then v's.
  LANEWISE_INLINE int key_channels() const { return key_heads * key_size; }
  LANEWISE_INLINE int channels() const { return 2 * key_channels() + value_heads * value_size; }

  LANEWISE_INLINE int64_t conv_start(int batch, int channel) const {
    return (int64_t{batch} * channels() + channel) * kConvWidth;
  }

  LANEWISE_INLINE NetStates states_at(int64_t conv_address, int64_t rule_address, int64_t count) const {
    const bool is_second = count & 1;
    return {reinterpret_cast<void*>(conv_address + (conv_address && is_second ? conv_bytes : 0)),
            reinterpret_cast<float*>(rule_address + (rule_address && is_second ? rule_bytes : 0))};
  }
};

Status gated_delta_rule(const DeltaRuleParams& params, const cpu::Context& context);
Status gated_delta_rule(const DeltaRuleParams& params, const gpu::Context& context);
Status delta_net(const DeltaNetParams& params, const cpu::Context& context);
Status delta_net(const DeltaNetParams& params, const gpu::Context& context);

}  // namespace lanewise
