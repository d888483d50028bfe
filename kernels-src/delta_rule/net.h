// What the backends share of a delta-net layer: its gates, and what passes between its three stages.
#pragma once

#include <cmath>

#include "delta_rule/params.h"

namespace lanewise::delta_rule {

struct Gates {
  float g, beta;
};

LANEWISE_INLINE Gates gates_of(float a, float b, float a_log, float dt_bias) {
  const float x = a + dt_bias, softplus = x > 20.0f ? x : log1pf(expf(x));
  return {-expf(a_log) * softplus, 1.0f / (1.0f + expf(-b))};
}

// The stages are the convolution with the gates, the rule, and the gated norm.
struct NetBuffers {
  void* convolved;  // [batch, tokens, channels]
  float *g, *beta;  // [batch, tokens, value_heads]
  void* mixed;      // [batch, tokens, value_heads, value_size]: the rule's output.
};

inline NetBuffers allocate_buffers(const DeltaNetParams& net, Scratch& scratch) {
  const int64_t rows = int64_t{net.sequences} * net.tokens, heads = rows * net.value_heads;
  return {scratch.allocate<char>(rows * net.channels() * size_of(net.dtype)), scratch.allocate<float>(heads),
          scratch.allocate<float>(heads),
          scratch.allocate<char>(heads * net.value_size * size_of(net.dtype))};
}

inline DeltaRuleParams rule_of(const DeltaNetParams& net, const NetBuffers& buffers) {
  const auto heads_at = [&](int channel, int size) {
    return TokenHeads{Floats{buffers.convolved, net.dtype}.address(channel),
                      int64_t{net.tokens} * net.channels(), net.channels(), size};
  };
  DeltaRuleParams rule{};
  static_cast<DeltaShape&>(rule) = net;
  rule.q = heads_at(0, net.key_size);
  rule.k = heads_at(net.key_channels(), net.key_size);
  rule.v = heads_at(2 * net.key_channels(), net.value_size);
  rule.g.data = buffers.g;
  rule.beta.data = buffers.beta;
  rule.scale = net.scale;
  rule.normalizes = true;
  rule.initial_state = net.before.rule;
  rule.final_state = net.after.rule;
  rule.out = buffers.mixed;
  return rule;
}

// Where a channel of the convolution is in the layer's inputs.
struct ChannelSource {
  const void* data;
  int64_t start, token_stride;
};

LANEWISE_INLINE ChannelSource source_in(const TokenHeads& heads, int batch, int head, int within) {
  return {heads.data, heads.start(batch, 0, head) + within, heads.token_stride};
}

LANEWISE_INLINE ChannelSource source_of(const DeltaNetParams& net, int batch, int channel) {
  const int keys = net.key_channels(), part = (channel >= keys) + (channel >= 2 * keys);
  const uint32_t within = channel - part * keys, width = part < 2 ? net.key_size : net.group * net.value_size;
  const int head = within / width, place = within % width;
  if (part == 0) return source_in(net.q, batch, head, place);
  return part == 1 ? source_in(net.k, batch, head, place) : source_in(net.v, batch, head, place);
}

}  // namespace lanewise::delta_rule
