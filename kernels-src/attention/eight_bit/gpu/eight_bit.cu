// Eight-bit attention on the GPU: the choice of kernel, and the statistics that INT8's rounding needs.
#include "attention/eight_bit/gpu/rounding.cuh"

namespace lanewise {
namespace attention {

using namespace gpu;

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

template <Vendor kOn>
Status attend_in_eight_bits(const EightBitParams& params, const Context& context) {
  AttentionParams attention = params.attention;
  // RDNA3's eight-bit WMMA is no faster than its 16-bit one, so rounding would only cost time and accuracy.
  if constexpr (kOn == Vendor::kNvidia) {
    ChannelStatistics statistics{};
    if (!params.is_e4m3) {
      constexpr int kLeastPartKeys = 256, kMaxParts = 32;
      statistics.kinds = params.rounds_values ? 2 : 1;
      statistics.parts = lesser(ceil_div(attention.keys, kLeastPartKeys), kMaxParts);
      const int64_t blocks =
          int64_t{attention.batch} * attention.kv_heads * statistics.kinds * statistics.parts;
      statistics.data = context.scratch.allocate<float>(blocks * attention.head_size);
      LANEWISE_TRY(with_element_type(attention.dtype, [&](auto type) {
        return launch<measure_channels<decltype(type)>>(context, blocks, kTokenThreads,
                                                        kTokenWarps * kMaxHeadSize * sizeof(float), attention,
                                                        statistics);
      }));
    }
    if (context.device.has_wgmma && attention.head_size <= kHopperEightBitChannels)
      return launch_hopper_eight_bit(params, statistics, context);
    if (!params.is_e4m3) return launch_nvidia_int8(params, statistics, context);
  }
  if (params.is_e4m3) {
    attention.kv_format = KvFormat::kE4m3;
    attention.has_e4m3_queries = true;
  }
  return attention_forward(attention, context);
}

}  // namespace attention

Status eight_bit_attention(const EightBitParams& params, const gpu::Context& context) {
  return attention::attend_in_eight_bits<gpu::kVendor>(params, context);
}

}  // namespace lanewise
