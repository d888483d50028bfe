// The parts of a delta-net layer that surround the rule, for its decode step and its prefill alike.
#pragma once

#include "arch/values.cuh"
#include "delta_rule/gpu/rule.cuh"
#include "delta_rule/net.h"

namespace lanewise::delta_rule {

Status launch_step(const DeltaNetParams& net, const Context& context);

LANEWISE_DEVICE float silu(float x) { return x * fast_sigmoid(x); }

// The causal convolution of two adjacent channels. Their weights are one 16-byte vector, and so is their
// state.
template <class T>
class PairConvolution {
 public:
  static constexpr int kRun = 8;  // Tokens that are loaded together.

  LANEWISE_DEVICE PairConvolution(const DeltaNetParams& net, int batch, int channel, ChannelSource source)
      : weights_(static_cast<const uint16_t*>(net.conv_weight) + channel * kConvWidth),
        inputs_(static_cast<const uint16_t*>(source.data) + source.start),
        token_stride_(source.token_stride),
        start_(net.conv_start(batch, channel)) {}

  LANEWISE_DEVICE void prefetch_from(const void* state) const {
    prefetch(weights_);
    if (state) prefetch(static_cast<const uint16_t*>(state) + start_);
  }

  // A null state is zeros.
  LANEWISE_DEVICE void load(const void* state) {
    window_ = state ? load_global<Vector16>(static_cast<const uint16_t*>(state) + start_) : Vector16{};
  }

  LANEWISE_DEVICE void store(void* state) const {
    store_global(static_cast<uint16_t*>(state) + start_, window_);
  }

  // Makes the window that of the moment before token `end`, which is at least kConvWidth.
  LANEWISE_DEVICE void load_inputs_before(int end) {
    window_ = {};
    LANEWISE_UNROLL
    for (int i = -kConvWidth; i < 0; ++i) push(input(end + i));
  }

  // Calls emit(token, both results) for at most kRun tokens from `begin`.
  template <class Emit>
  LANEWISE_DEVICE void run(int begin, int end, Emit emit) {
    const Vector16 weight_bits = load_global<Vector16>(weights_);
    uint32_t pairs[kRun];
    LANEWISE_UNROLL
    for (int i = 0; i < kRun; ++i) pairs[i] = begin + i < end ? input(begin + i) : 0;
    const F32x8 weights = widened<T>(weight_bits);
    LANEWISE_UNROLL
    for (int i = 0; i < kRun; ++i) {
      if (begin + i >= end) break;
      push(pairs[i]);
      const F32x8 taps = widened<T>(window_);
      float sums[2] = {};
      LANEWISE_UNROLL
      for (int j = 0; j < 2 * kConvWidth; ++j)
        sums[j / kConvWidth] = fmaf(weights.values[j], taps.values[j], sums[j / kConvWidth]);
      emit(begin + i, pack<T>(silu(sums[0]), silu(sums[1])));
    }
  }

 private:
  LANEWISE_DEVICE uint32_t input(int token) const {
    return load_global<uint32_t>(inputs_ + token * token_stride_);
  }

  LANEWISE_DEVICE void push(uint32_t pair) {
    const uint32_t* old = window_.word;
    window_ = {{old[0] >> 16 | old[1] << 16, old[1] >> 16 | pair << 16, old[2] >> 16 | old[3] << 16,
                old[3] >> 16 | (pair & 0xFFFF0000u)}};
  }

  const uint16_t *weights_, *inputs_;
  int64_t token_stride_, start_;
  Vector16 window_;  // Four inputs of the first channel, oldest first, and then the second's.
};

// One token of one value head.
struct NetHead {
  int batch, token, key_head, member;
};

template <class T>
LANEWISE_DEVICE Gates gates_at(const DeltaNetParams& net, NetHead at) {
  const uint32_t a = head_at(net.a, at.batch, at.token, at.key_head)[at.member];
  const uint32_t b = head_at(net.b, at.batch, at.token, at.key_head)[at.member];
  const int head = at.key_head * net.group + at.member;
  const float a_log = load_gate(net.a_log, head), dt_bias = load_gate(net.dt_bias, head);
  return gates_of(unpack<T>(a).x, unpack<T>(b).x, a_log, dt_bias);
}

// In the gated norm, this many lanes share a head, and each has eight channels.
inline constexpr int kNormLanes = kMaxNetHeadSize / kVectorElements;

LANEWISE_DEVICE int norm_channel() { return thread_id() % kNormLanes * kVectorElements; }

// norm_weight * silu(z)
template <class T>
LANEWISE_DEVICE F32x8 norm_gates(const DeltaNetParams& net, NetHead at) {
  const uint16_t* z = head_at(net.z, at.batch, at.token, at.key_head) + at.member * net.value_size;
  const Vector16 z_bits = load_global<Vector16>(z + norm_channel());
  const auto weight_bits = static_cast<const Vector16*>(net.norm_weight.address(norm_channel()));
  F32x8 gates;
  if (net.norm_weight.dtype == DType::kF32) {
    const Vector16 halves[2] = {load_global<Vector16>(weight_bits), load_global<Vector16>(weight_bits + 1)};
    gates = bit_cast<F32x8>(halves);
  } else {
    const Vector16 bits = load_global<Vector16>(weight_bits);
    gates = net.norm_weight.dtype == DType::kBF16 ? widened<BF16>(bits) : widened<F16>(bits);
  }
  const F32x8 wide = widened<T>(z_bits);
  LANEWISE_UNROLL
  for (int i = 0; i < kVectorElements; ++i) gates.values[i] *= silu(wide.values[i]);
  return gates;
}

// Whole warps call it. A lane that has no channels passes zeros for x.
template <class T>
LANEWISE_DEVICE void store_gated_norm(const DeltaNetParams& net, NetHead at, bool has_channels,
                                      const F32x8& x, const F32x8& gates) {
  const float squares = reduce_lanes<kNormLanes>(sum_of_squares(x), Sum{});
  const float factor = rsqrtf(squares * fast_reciprocal(net.value_size) + net.epsilon);
  const int64_t index = net.head_index(at.batch, at.token, at.key_head * net.group + at.member);
  uint16_t* out = static_cast<uint16_t*>(net.out) + index * net.value_size;
  if (has_channels) store_narrowed<T>(out + norm_channel(), scaled(x, factor, gates, 0.0f));
}

}  // namespace lanewise::delta_rule
