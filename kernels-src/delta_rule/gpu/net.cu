// A delta-net layer's prefill: the convolution and the gates, then the rule, then the gated norm.
#include "delta_rule/gpu/net.cuh"

namespace lanewise {
namespace delta_rule {

constexpr int kNetThreads = 128, kConvTokens = 32;

// A thread takes kConvTokens tokens of two channels. Those past the channels take a head's gates instead.
template <class T>
__global__ void __launch_bounds__(kNetThreads)
    convolve(DeltaNetParams net, NetBuffers buffers, uint32_t row_blocks) {
  uint32_t batch = blockIdx.x;
  const int channel = 2 * (take_digit(batch, row_blocks) * kNetThreads + thread_id());
  const int begin = take_digit(batch, ceil_div(net.tokens, kConvTokens)) * kConvTokens;
  const int end = lesser(begin + kConvTokens, net.tokens), channels = net.channels();
  pdl_wait_and_trigger();

  if (channel >= channels) {
    const int item = (channel - channels) / 2, head = item % net.value_heads,
              token = begin + item / net.value_heads;
    if (token >= end) return;
    const Gates gates =
        gates_at<T>(net, {static_cast<int>(batch), token, head / net.group, head % net.group});
    buffers.g[net.head_index(batch, token, head)] = gates.g;
    buffers.beta[net.head_index(batch, token, head)] = gates.beta;
    return;
  }

  PairConvolution<T> convolution(net, batch, channel, source_of(net, batch, channel));
  begin == 0 ? convolution.load(net.before.conv) : convolution.load_inputs_before(begin);
  uint16_t* out =
      static_cast<uint16_t*>(buffers.convolved) + int64_t{batch} * net.tokens * channels + channel;
  LANEWISE_NO_UNROLL
  for (int first = begin; first < end; first += convolution.kRun) {
    convolution.run(first, end, [&](int token, uint32_t pair) {
      *reinterpret_cast<uint32_t*>(out + int64_t{token} * channels) = pair;
    });
  }
  if (end == net.tokens) convolution.store(net.after.conv);
}

template <class T>
__global__ void __launch_bounds__(kNetThreads)
    normalize_heads(DeltaNetParams net, NetBuffers buffers, uint32_t row_blocks) {
  uint32_t batch = blockIdx.x;
  const int head = (take_digit(batch, row_blocks) * kNetThreads + thread_id()) / kNormLanes;
  const int token = take_digit(batch, net.tokens);
  const NetHead at{static_cast<int>(batch), token, head / net.group, head % net.group};
  const bool has_channels = head < net.value_heads && norm_channel() < net.value_size;
  pdl_wait_and_trigger();

  Vector16 x{};
  F32x8 gates{};
  if (has_channels) {
    const int64_t start = net.head_index(batch, token, head) * net.value_size + norm_channel();
    x = load_global<Vector16>(static_cast<const uint16_t*>(buffers.mixed) + start);
    gates = norm_gates<T>(net, at);
  }
  store_gated_norm<T>(net, at, has_channels, widened<T>(x), gates);
}

}  // namespace delta_rule

Status delta_net(const DeltaNetParams& net, const gpu::Context& context) {
  using namespace delta_rule;
  if (net.tokens <= kMaxNetStepTokens) return launch_step(net, context);
  const NetBuffers buffers = allocate_buffers(net, context.scratch);
  const uint32_t conv_blocks = ceil_div(net.channels() / 2 + kConvTokens * net.value_heads, kNetThreads);
  const uint32_t norm_blocks = ceil_div(net.value_heads * kNormLanes, kNetThreads);
  const int64_t batch = net.sequences;
  return with_element_type(net.dtype, [&](auto type) {
    using T = decltype(type);
    LANEWISE_TRY(launch<convolve<T>>(context, batch * ceil_div(net.tokens, kConvTokens) * conv_blocks,
                                     kNetThreads, 0, net, buffers, conv_blocks));
    LANEWISE_TRY(gated_delta_rule(rule_of(net, buffers), context));
    return launch<normalize_heads<T>>(context, batch * net.tokens * norm_blocks, kNetThreads, 0, net, buffers,
                                      norm_blocks);
  });
}

}  // namespace lanewise
