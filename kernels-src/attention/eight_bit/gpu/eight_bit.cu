// Eight-bit attention on the GPU's portable path: ordinary attention, on e4m3 in place or on rounded copies.
// NVIDIA's INT8 has a kernel of its own. RDNA3's eight-bit WMMA is no faster than its 16-bit one.
#include "attention/eight_bit/gpu/rounding.cuh"

namespace lanewise {
namespace attention {

using namespace gpu;

inline constexpr int kPanels = kMaxHeadSize / kPanelChannels;
inline constexpr int kTokenWarps = kTokenThreads / kLanes;

template <class T>
__global__ void __launch_bounds__(kTokenThreads)
    measure_channels(AttentionParams params, ChannelStatistics statistics) {
  uint32_t block = blockIdx.x;
  const int part = take_digit(block, statistics.parts), kind = take_digit(block, statistics.kinds);
  const int head = take_digit(block, params.kv_heads), share = ceil_div(params.keys, statistics.parts);
  const HeadReader<T> reader(kind == statistics.kKeySums ? params.k : params.v, block, head,
                             lesser(part * share + share, params.keys), params.head_size);
  const auto combine = [&](float a, float b) { return statistics.combine(kind, a, b); };
  pdl_wait_and_trigger();

  float* warp_totals = shared_at<float>(0);
  LANEWISE_NO_UNROLL
  for (int panel = 0; panel * kPanelChannels < params.head_size; ++panel) {
    constexpr int kInFlight = 8;
    F32x8 totals{};
    for (int first = part * share + own_token(); first < reader.tokens; first += kInFlight * kInt8BlockKeys) {
      typename HeadReader<T>::Eight loaded[kInFlight];
      LANEWISE_UNROLL
      for (int i = 0; i < kInFlight; ++i) loaded[i] = reader.load(first + i * kInt8BlockKeys, panel);
      LANEWISE_UNROLL
      for (const auto& eight : loaded) {
        const F32x8 terms = reader.decode(eight);
        LANEWISE_UNROLL
        for (int i = 0; i < kVectorElements; ++i)
          totals.values[i] = combine(totals.values[i], terms.values[i]);
      }
    }
    LANEWISE_UNROLL
    for (float& total : totals.values) {
      total = combine(total, shuffle_xor<kTokenLanes>(total));
      total = combine(total, shuffle_xor<2 * kTokenLanes>(total));
    }
    if (lane_id() < kTokenLanes)
      *reinterpret_cast<F32x8*>(warp_totals + warp_id() * kMaxHeadSize + own_channel(panel)) = totals;
  }
  sync_block();
  if (thread_id() >= params.head_size) return;
  float total = 0.0f;
  for (int warp = 0; warp < kTokenWarps; ++warp)
    total = combine(total, warp_totals[warp * kMaxHeadSize + thread_id()]);
  statistics.data[int64_t{blockIdx.x} * params.head_size + thread_id()] = total;
}

struct CopyJob {
  HeadRows from, to;
  int tokens, heads;
  Rounding rounding;
};

template <class Input>
__global__ void __launch_bounds__(kTokenThreads)
    copy_rounded(AttentionParams params, CopyJob job, ChannelStatistics statistics) {
  uint32_t block = blockIdx.x;
  const int head = take_digit(block, job.heads);
  const int token = take_digit(block, ceil_div(job.tokens, kInt8BlockKeys)) * kInt8BlockKeys + own_token();
  const int batch = block;
  const HeadReader<Input> reader(job.from, batch, head, job.tokens, params.head_size);
  pdl_wait_and_trigger();
  typename HeadReader<Input>::Eight loaded[kPanels];
  LANEWISE_UNROLL
  for (int panel = 0; panel < kPanels; ++panel) loaded[panel] = reader.load(token, panel);
  F32x8 panels[kPanels];
  LANEWISE_UNROLL
  for (int panel = 0; panel < kPanels; ++panel) panels[panel] = reader.decode(loaded[panel]);

  const bool is_int8 = job.rounding != Rounding::kE4m3Channels;
  if (job.rounding != Rounding::kInt8Rows) {
    TokenSharedState::share_channels(
        statistics.finish(params, batch, head, is_int8 ? statistics.kKeySums : statistics.kValueMagnitudes));
  }
  if (is_int8) {
    const float scale = to_int8_codes(panels, job.rounding, token < job.tokens) * copied_share(job.rounding);
    LANEWISE_UNROLL
    for (int i = 0; i < kPanels * kVectorElements; ++i)
      panels[i / kVectorElements].values[i % kVectorElements] *= scale;
  } else {
    round_by_channel(panels);
  }

  uint16_t* to = static_cast<uint16_t*>(job.to.data) + batch * job.to.batch_stride +
                 token * job.to.token_stride + head * job.to.head_stride;
  LANEWISE_UNROLL
  for (int panel = 0; panel < kPanels; ++panel) {
    if (token < job.tokens && own_channel(panel) < params.head_size)
      *reinterpret_cast<Vector16*>(to + own_channel(panel)) = narrowed<Input>(panels[panel]);
  }
}

Status measure(const EightBitParams& params, const Context& context, ChannelStatistics& statistics) {
  constexpr int kLeastPartKeys = 256, kMaxParts = 32;
  const AttentionParams& attention = params.attention;
  statistics.kinds = params.rounds_values ? 2 : 1;
  statistics.parts = lesser(ceil_div(attention.keys, kLeastPartKeys), kMaxParts);
  const int64_t blocks = int64_t{attention.batch} * attention.kv_heads * statistics.kinds * statistics.parts;
  statistics.data = context.scratch.allocate<float>(blocks * attention.head_size);
  return with_element_type(attention.dtype, [&](auto type) {
    return launch<measure_channels<decltype(type)>>(
        context, blocks, kTokenThreads, kTokenWarps * kMaxHeadSize * sizeof(float), attention, statistics);
  });
}

template <Vendor kOn>
Status portable_int8(const EightBitParams& params, ChannelStatistics statistics, const Context& context) {
  if constexpr (kOn == Vendor::kNvidia) {
    return launch_nvidia_int8(params, statistics, context);
  } else {
    const auto write = [&](const HeadRows& from, const HeadRows& to, int tokens, int heads,
                           Rounding rounding) {
      const int64_t blocks = int64_t{params.attention.batch} * heads * ceil_div(tokens, kInt8BlockKeys);
      return with_element_type(params.attention.dtype, [&](auto type) {
        return launch<copy_rounded<decltype(type)>>(context, blocks, kTokenThreads, sizeof(TokenSharedState),
                                                    params.attention,
                                                    CopyJob{from, to, tokens, heads, rounding}, statistics);
      });
    };
    return attend_to_copies(params, context, write);
  }
}

}  // namespace attention

Status eight_bit_attention(const EightBitParams& params, const gpu::Context& context) {
  using namespace attention;
  ChannelStatistics statistics{};
  if (!params.is_e4m3) LANEWISE_TRY(measure(params, context, statistics));
  if constexpr (kVendor == Vendor::kNvidia) {
    if (context.device.has_wgmma && params.attention.head_size <= kHopperEightBitChannels)
      return launch_hopper_eight_bit(params, statistics, context);
  }
  if (params.is_e4m3) {
    AttentionParams in_place = params.attention;
    in_place.kv_format = KvFormat::kE4m3;
    in_place.has_e4m3_queries = true;
    return attention_forward(in_place, context);
  }
  return portable_int8<kVendor>(params, statistics, context);
}

}  // namespace lanewise
