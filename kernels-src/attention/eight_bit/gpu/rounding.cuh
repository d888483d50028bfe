// Reads and rounds the inputs of eight-bit attention. A block takes 32 tokens of one head, with eight lanes
// to a token.
#pragma once

#include "arch/values.cuh"
#include "attention/common/gpu/kv_formats.cuh"
#include "attention/common/gpu/schedule.cuh"
#include "attention/eight_bit/params.h"

namespace lanewise::attention {

template <class Input>
using OutputOf = std::conditional_t<kIsE4M3<Input>, gpu::BF16, Input>;

template <class Body>
Status with_input_type(const EightBitParams& params, Body body) {
  return params.is_e4m3 ? body(E4M3{}) : gpu::with_element_type(params.attention.dtype, body);
}

inline constexpr int kTokenLanes = 8, kTokenThreads = kTokenLanes * kInt8BlockKeys;
inline constexpr int kPanelChannels = kTokenLanes * gpu::kVectorElements;
static_assert(kTokenThreads >= kMaxHeadSize);

LANEWISE_DEVICE int own_token() { return gpu::thread_id() / kTokenLanes; }
LANEWISE_DEVICE int own_channel(int panel) {
  return panel * kPanelChannels + gpu::thread_id() % kTokenLanes * gpu::kVectorElements;
}

// One head of one sequence.
template <class Input>
struct HeadReader {
  using Element = std::conditional_t<kIsE4M3<Input>, uint8_t, uint16_t>;
  using Eight = gpu::AlignedArray<uint32_t, 2 * sizeof(Element)>;

  const Element* data;
  int64_t token_stride;
  int tokens, head_size;

  LANEWISE_DEVICE HeadReader(const HeadRows& rows, int batch, int head, int tokens, int head_size)
      : data(static_cast<const Element*>(rows.data) + batch * rows.batch_stride + head * rows.head_stride),
        token_stride(rows.token_stride),
        tokens(tokens),
        head_size(head_size) {}

  // Zeros past the last token or channel.
  LANEWISE_DEVICE Eight load(int token, int panel) const {
    const int channel = own_channel(panel);
    return token < tokens && channel < head_size
               ? *reinterpret_cast<const Eight*>(data + token * token_stride + channel)
               : Eight{};
  }

  LANEWISE_DEVICE static gpu::F32x8 decode(const Eight& eight) {
    if constexpr (kIsE4M3<Input>) {
      gpu::F32x8 wide;
      LANEWISE_UNROLL
      for (int i = 0; i < gpu::kVectorElements; ++i)
        wide.values[i] = from_e4m3(eight.values[i / 4] >> i % 4 * 8);
      return wide;
    } else {
      return gpu::widened<Input>(bit_cast<gpu::Vector16>(eight));
    }
  }
};

// Partial statistics for each channel of each KV head, over parts of the sequence: the sum of k, and the
// largest magnitude of v.
struct ChannelStatistics {
  enum Kind { kKeySums, kValueMagnitudes };

  float* data;  // [batch, kv_head, kind, part, channel]
  int kinds, parts;

  LANEWISE_DEVICE static float combine(int kind, float a, float b) {
    return kind == kKeySums ? a + b : bit_cast<float>(greater(magnitude_bits(a), magnitude_bits(b)));
  }

  // Reduces the parts. Thread c gets channel c's mean key, or the scale of its values.
  LANEWISE_DEVICE float finish(const AttentionParams& params, int batch, int head, Kind kind) const {
    const int64_t first = ((int64_t{batch} * params.kv_heads + head) * kinds + kind) * parts;
    const float* own = data + first * params.head_size + gpu::thread_id();
    float total = 0.0f;
    if (gpu::thread_id() < params.head_size) {
      _Pragma("unroll 8") for (int part = 0; part < parts; ++part) {
        total = combine(kind, total, own[part * params.head_size]);
      }
    }
    return kind == kKeySums ? total / params.keys : e4m3_scale(magnitude_bits(total));
  }
};

// Lies at the start of shared memory.
struct TokenSharedState {
  alignas(gpu::F32x8) float channels[kTokenThreads];  // From ChannelStatistics::finish.
  uint32_t magnitudes[kTokenThreads / gpu::kLanes];

  LANEWISE_DEVICE static TokenSharedState& get() { return *gpu::shared_at<TokenSharedState>(0); }

  LANEWISE_DEVICE static void share_channels(float own) {
    get().channels[gpu::thread_id()] = own;
    gpu::sync_block();
  }

  LANEWISE_DEVICE static gpu::F32x8 own_channels(int panel) {
    return *reinterpret_cast<const gpu::F32x8*>(get().channels + own_channel(panel));
  }
};

// Replaces a thread's keys, less the mean key, by their int8 codes, and gives the scale of their block.
template <int kPanels>
LANEWISE_DEVICE float to_int8_codes(gpu::F32x8 (&panels)[kPanels], bool is_present) {
  using namespace gpu;
  uint32_t largest = 0;
  LANEWISE_UNROLL
  for (int panel = 0; panel < kPanels; ++panel) {
    if (is_present) add_scaled(panels[panel], -1.0f, TokenSharedState::own_channels(panel));
    LANEWISE_UNROLL
    for (const float value : panels[panel].values) largest = greater(largest, magnitude_bits(value));
  }
  largest = reduce_lanes(largest, Max{});
  sync_block();
  if (lane_id() == 0) TokenSharedState::get().magnitudes[warp_id()] = largest;
  sync_block();
  largest = TokenSharedState::get().magnitudes[thread_id() % kTokenLanes];
  static_assert(kTokenThreads / kLanes == kTokenLanes);
  const float scale = int8_scale(reduce_lanes<kTokenLanes>(largest, Max{})), inverse = 1.0f / scale;
  LANEWISE_UNROLL
  for (F32x8& panel : panels) {
    LANEWISE_UNROLL
    for (float& value : panel.values) value = rintf(value * inverse);
  }
  return scale;
}

// Rounds a thread's values to e4m3, with the channels' scales in TokenSharedState.
template <int kPanels>
LANEWISE_DEVICE void round_by_channel(gpu::F32x8 (&panels)[kPanels]) {
  LANEWISE_UNROLL
  for (int panel = 0; panel < kPanels; ++panel) {
    const gpu::F32x8 scales = TokenSharedState::own_channels(panel);
    LANEWISE_UNROLL
    for (int i = 0; i < gpu::kVectorElements; ++i) {
      float& value = panels[panel].values[i];
      value = round_to_e4m3(value * gpu::fast_reciprocal(scales.values[i])) * scales.values[i];
    }
  }
}

inline constexpr int kHopperEightBitChannels = 128;

Status launch_hopper_eight_bit(const EightBitParams& params, ChannelStatistics statistics,
                               const gpu::Context& context);
Status launch_nvidia_int8(const EightBitParams& params, ChannelStatistics statistics,
                          const gpu::Context& context);

}  // namespace lanewise::attention
