// The delta rule and its layer on vectors. Compiled once for each instruction set.
#include "arch/cpu/exp_simd.h"

// The state's columns are independent. A task takes a strip of them through a whole sequence, in L1.
inline constexpr int kStripVectors = 4, kStripColumns = kStripVectors * kLanes;
using StripRow = F32[kStripVectors];

inline int strip_columns() { return kStripColumns; }

// Widens a head of q or k, and gives the factor that normalizes it.
inline float widen_head(const DeltaRuleParams& params, const TokenHeads& heads, int64_t start, float* to) {
  F32 squares{};
  for (int i = 0; i < params.key_size; i += kLanes) {
    const F32 values = load_floats(params.dtype, heads.data, start + i, start + params.key_size);
    squares = mul_add(values, values, squares);
    store(to + i, values);
  }
  return params.normalizes ? 1.0f / std::sqrt(sum_of_lanes(squares) + kL2NormEpsilon) : 1.0f;
}

inline void advance_strip(const DeltaRuleParams& params, StripRow* state, int batch, int token, int head,
                          int first) {
  float q[kMaxDeltaKeySize], k[kMaxDeltaKeySize];
  const int key_head = head / params.group, size = params.value_size;
  const float q_factor = widen_head(params, params.q, params.q.start(batch, token, key_head), q);
  const float k_factor = widen_head(params, params.k, params.k.start(batch, token, key_head), k);
  const int64_t index = params.head_index(batch, token, head);
  const float decay = std::exp(value_at(params.g, index)), beta = value_at(params.beta, index);

  // Two sets of sums hide the latency of the additions.
  StripRow even{}, odd{}, update;
  for (int row = 0; row < params.key_size; row += 2) {
    LANEWISE_UNROLL
    for (int i = 0; i < kStripVectors; ++i) {
      even[i] = mul_add(splat(k[row]), state[row][i], even[i]);
      odd[i] = mul_add(splat(k[row + 1]), state[row + 1][i], odd[i]);
    }
  }
  const void* v = element_at(params.v.data, params.dtype, params.v.start(batch, token, head));
  LANEWISE_UNROLL
  for (int i = 0; i < kStripVectors; ++i) {
    const F32 predicted = (even[i] + odd[i]) * (decay * k_factor);
    update[i] = (load_floats(params.dtype, v, first + i * kLanes, size) - predicted) * (beta * k_factor);
  }

  StripRow sums{};
  for (int row = 0; row < params.key_size; ++row) {
    LANEWISE_UNROLL
    for (int i = 0; i < kStripVectors; ++i) {
      state[row][i] = mul_add(splat(k[row]), update[i], state[row][i] * decay);
      sums[i] = mul_add(splat(q[row]), state[row][i], sums[i]);
    }
  }
  void* out = element_at(params.out, params.dtype, index * size);
  LANEWISE_UNROLL
  for (int i = 0; i < kStripVectors; ++i) {
    const int column = first + i * kLanes;
    if (column < size) store_floats(params.dtype, out, column, size, sums[i] * (params.scale * q_factor));
  }
}

inline void run_strip(const DeltaRuleParams& params, int sequence, int head, int first) {
  StripRow state[kMaxDeltaKeySize];
  const int size = params.value_size, vectors = lesser(kStripVectors, ceil_div(size - first, kLanes));
  const int64_t start = params.state_start(sequence, head);
  for (int row = 0; row < params.key_size; ++row) {
    for (int i = 0; i < kStripVectors; ++i) {
      state[row][i] =
          params.initial_state
              ? load_floats(DType::kF32, params.initial_state + start + row * size, first + i * kLanes, size)
              : F32{};
    }
  }
  const TokenSpan span = params.span(sequence);
  for (int token = span.begin; token < span.end; ++token)
    advance_strip(params, state, span.batch, token, head, first);
  for (int row = 0; params.final_state && row < params.key_size; ++row) {
    for (int i = 0; i < vectors; ++i)
      store_floats(DType::kF32, params.final_state + start + row * size, first + i * kLanes, size,
                   state[row][i]);
  }
}

// Convolves `count` channels of one head, through all the tokens of a sequence.
inline void convolve_head(const DeltaNetParams& net, void* convolved, int batch, int first, int count) {
  const DType dtype = net.dtype;
  const delta_rule::ChannelSource source = delta_rule::source_of(net, batch, first);
  const void* weight = element_at(net.conv_weight, dtype, int64_t{first} * kConvWidth);
  const int64_t start = net.conv_start(batch, first);
  const void* before = net.before.conv ? element_at(net.before.conv, dtype, start) : nullptr;

  // In memory a channel's taps are adjacent. Here each vector holds one tap of kLanes channels.
  F32 weights[kMaxNetHeadSize / kLanes][kConvWidth], windows[kMaxNetHeadSize / kLanes][kConvWidth];
  const int vectors = ceil_div(count, kLanes), taps = count * kConvWidth;
  for (int i = 0; i < vectors; ++i) {
    for (int j = 0; j < kConvWidth; ++j) {
      weights[i][j] = load_floats(dtype, weight, (i * kConvWidth + j) * kLanes, taps);
      windows[i][j] = before ? load_floats(dtype, before, (i * kConvWidth + j) * kLanes, taps) : F32{};
    }
    deinterleave<kConvWidth>(weights[i]);
    deinterleave<kConvWidth>(windows[i]);
  }
  for (int token = 0; token < net.tokens; ++token) {
    const void* x = element_at(source.data, dtype, source.start + token * source.token_stride);
    void* out = element_at(convolved, dtype, (int64_t{batch} * net.tokens + token) * net.channels() + first);
    for (int i = 0; i < vectors; ++i) {
      F32 sum{};
      LANEWISE_UNROLL
      for (int j = 0; j < kConvWidth; ++j) {
        windows[i][j] = j + 1 < kConvWidth ? windows[i][j + 1] : load_floats(dtype, x, i * kLanes, count);
        sum = mul_add(weights[i][j], windows[i][j], sum);
      }
      store_floats(dtype, out, i * kLanes, count, sum * sigmoid(sum));
    }
  }
  for (int i = 0; net.after.conv && i < vectors; ++i) {
    deinterleave<kLanes>(windows[i]);
    for (int j = 0, at = i * kConvWidth * kLanes; j < kConvWidth && at < taps; ++j, at += kLanes)
      store_floats(dtype, element_at(net.after.conv, dtype, start), at, taps, windows[i][j]);
  }
}

inline void normalize_head(const DeltaNetParams& net, const void* mixed, int batch, int token, int head) {
  const DType dtype = net.dtype;
  const int size = net.value_size, key_head = head / net.group, member = head % net.group;
  const void* x = element_at(mixed, dtype, net.head_index(batch, token, head) * size);
  const void* z = element_at(net.z.data, dtype, net.z.start(batch, token, key_head) + member * size);
  void* out = element_at(net.out, dtype, net.head_index(batch, token, head) * size);
  F32 squares{};
  for (int i = 0; i < size; i += kLanes) {
    const F32 values = load_floats(dtype, x, i, size);
    squares = mul_add(values, values, squares);
  }
  const float factor = 1.0f / std::sqrt(sum_of_lanes(squares) / size + net.epsilon);
  for (int i = 0; i < size; i += kLanes) {
    const F32 gate = load_floats(dtype, z, i, size);
    const F32 weight = load_floats(net.norm_weight.dtype, net.norm_weight.data, i, size);
    store_floats(dtype, out, i, size,
                 load_floats(dtype, x, i, size) * factor * weight * gate * sigmoid(gate));
  }
}
