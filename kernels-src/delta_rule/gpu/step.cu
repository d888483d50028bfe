// A delta-net layer's decode step, in one launch. A block has one value head, so its norm needs no other
// block.
//
// While the state loads, separate warps convolve, compute the gates of the rule, and those of the norm. The
// value heads of a group each convolve the same q and k, and the first stores their state.
#include "delta_rule/gpu/net.cuh"
#include "delta_rule/gpu/state_tile.cuh"

namespace lanewise {
namespace delta_rule {

constexpr int kStrips = kMaxNetHeadSize / kTileSide, kStepThreads = kStrips * kStrips * kLanes;
constexpr int kPartThreads = kMaxNetHeadSize / 2;  // For each of q, k and v.
constexpr int kGateThread = 3 * kPartThreads,
              kFirstNormThread = kStepThreads - kMaxNetStepTokens * kNormLanes;

struct alignas(kVectorBytes) StepShared {
  uint8_t sums[kStepThreads / kLanes * StateTile::kWarpBytes];
  float convolved[3][kMaxNetStepTokens][kMaxNetHeadSize];  // q, k and v.
  float mixed[kMaxNetStepTokens][kMaxNetHeadSize];
  F32x8 norm_gates[kMaxNetStepTokens * kNormLanes];
  Gates gates[kMaxNetStepTokens];  // With g already exponentiated.
};

struct StepStates {
  NetStates before, after;
};

template <Reading kReading>
LANEWISE_DEVICE StepStates find_states(const DeltaNetParams& net) {
  if (!net.place) return {net.before, net.after};
  const int64_t conv = read<kReading>(net.place), rule = read<kReading>(net.place + 1);
  const int64_t count = read<kReading>(net.length);
  return {net.states_at(conv, rule, count), net.states_at(conv, rule, ~count)};
}

template <class T>
__global__ void LANEWISE_BLOCKS_OF(kStepThreads, 1) step(DeltaNetParams net) {
  static_assert(kMaxNetStepTokens <= PairConvolution<T>::kRun);
  StepShared& shared = *shared_at<StepShared>(0);
  uint32_t block = blockIdx.x;
  const int member = take_digit(block, net.group), key_head = take_digit(block, net.key_heads), batch = block;
  const int head = key_head * net.group + member, thread = thread_id();
  const int64_t start = net.state_start(batch, head);
  StateTile state(net, warp_id() / kStrips * kTileSide, kStrips, warp_id() % kStrips);

  const int part = warp_id() / (kPartThreads / kLanes), within = thread % kPartThreads * 2;
  const bool convolves = part < 3 && within < (part < 2 ? net.key_size : net.value_size);
  const int channel =
      part * net.key_channels() + (part < 2 ? key_head * net.key_size : head * net.value_size) + within;
  const ChannelSource source = part == 0 ? source_in(net.q, batch, key_head, within)
                               : part == 1
                                   ? source_in(net.k, batch, key_head, within)
                                   : source_in(net.v, batch, key_head, member * net.value_size + within);
  PairConvolution<T> convolution(net, batch, channel, source);
  const int norm_thread = thread - kFirstNormThread;
  const NetHead norm_head{batch, norm_thread / kNormLanes, key_head, member};
  const bool has_norm_channels =
      norm_thread >= 0 && norm_head.token < net.tokens && norm_channel() < net.value_size;

  if constexpr (kVendor == Vendor::kNvidia) {  // RDNA3 has no prefetch for the speculative read to steer.
    const NetStates likely = find_states<Reading::kSpeculative>(net).before;
    if (likely.rule) state.prefetch_from(likely.rule + start);
    if (convolves) convolution.prefetch_from(likely.conv);
  }
  if (has_norm_channels) prefetch(net.norm_weight.address(norm_channel()));
  if (thread == kGateThread) {
    prefetch(net.a_log.address(head));
    prefetch(net.dt_bias.address(head));
  }
  pdl_wait_and_trigger();

  const auto [before, after] = find_states<Reading::kAfterWait>(net);
  state.load(before.rule ? before.rule + start : nullptr);
  if (convolves) {
    convolution.load(before.conv);
    convolution.run(0, net.tokens, [&](int token, uint32_t pair) {
      reinterpret_cast<float2&>(shared.convolved[part][token][within]) = unpack<T>(pair);
    });
    if (after.conv && (part == 2 || member == 0)) convolution.store(after.conv);
  } else if (part < 3) {
    LANEWISE_NO_UNROLL
    for (int token = 0; token < net.tokens; ++token)
      reinterpret_cast<float2&>(shared.convolved[part][token][within]) = float2{0.0f, 0.0f};
  } else if (const int token = thread - kGateThread; token < net.tokens) {
    const Gates gates = gates_at<T>(net, {batch, token, key_head, member});
    shared.gates[token] = {expf(gates.g), gates.beta};
  } else if (has_norm_channels) {
    shared.norm_gates[norm_thread] = norm_gates<T>(net, norm_head);
  }
  sync_block();

  LANEWISE_NO_UNROLL
  for (int token = 0; token < net.tokens; ++token) {
    const Token inputs{reinterpret_cast<const F32x8&>(shared.convolved[0][token][state.row]),
                       reinterpret_cast<const F32x8&>(shared.convolved[1][token][state.row]),
                       reinterpret_cast<const F32x4&>(shared.convolved[2][token][state.column]),
                       shared.gates[token].g, shared.gates[token].beta};
    const F32x4 out = state.advance(inputs, token, true, net.scale);
    if (state.row == 0) reinterpret_cast<F32x4&>(shared.mixed[token][state.column]) = out;
  }
  sync_block();
  if (after.rule) state.store(after.rule + start);

  if (norm_thread < 0) return;
  F32x8 x{}, gates{};
  if (has_norm_channels) {
    x = reinterpret_cast<const F32x8&>(shared.mixed[norm_head.token][norm_channel()]);
    gates = shared.norm_gates[norm_thread];
  }
  store_gated_norm<T>(net, norm_head, has_norm_channels, x, gates);
}

Status launch_step(const DeltaNetParams& net, const Context& context) {
  return with_element_type(net.dtype, [&](auto type) {
    return launch<step<decltype(type)>>(context, int64_t{net.sequences} * net.value_heads, kStepThreads,
                                        sizeof(StepShared), net);
  });
}

}  // namespace delta_rule
}  // namespace lanewise
