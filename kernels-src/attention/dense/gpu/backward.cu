// Attention backward on the portable multiply, and the kernels around it.
#include "attention/dense/gpu/backward.cuh"
#include "attention/dense/gpu/row_terms.cuh"

namespace lanewise::attention {

using namespace gpu;

template <class T>
struct PortableProduct {
  static constexpr bool kIsWgmma = false;

  template <int kTiles, class Own, class Other>
  LANEWISE_DEVICE static void multiply(Accumulator (&scores)[kTiles], Own own, int tile_row, Other other) {
    LANEWISE_UNROLL
    for (Accumulator& tile : scores) tile = {};
    LANEWISE_UNROLL
    for (int channel = 0; channel < Other::kColumns; channel += 16) {
      const FragmentA lhs = own.template load<FragmentA>(tile_row, channel);
      LANEWISE_UNROLL
      for (int j = 0; j < kTiles; ++j)
        multiply_add<T>(scores[j], lhs, other.template load<FragmentB>(16 * j, channel));
      if (channel % 32 == 16) limit_lookahead();
    }
  }

  template <int kChannelTiles, int kTiles, class Other>
  LANEWISE_DEVICE static void accumulate(Accumulator (&sums)[kChannelTiles],
                                         const Accumulator (&probs)[kTiles], Other other) {
    LANEWISE_UNROLL
    for (int j = 0; j < kTiles; ++j) {
      const FragmentA lhs = to_fragment_a<T>(probs[j]);
      LANEWISE_UNROLL
      for (int c = 0; c < kChannelTiles; ++c) {
        multiply_add<T>(sums[c], lhs, other.template load<FragmentB>(16 * c, 16 * j));
        if (c % 2 == 1) limit_lookahead();
      }
    }
  }

  template <class Sums>
  LANEWISE_DEVICE static void settle(Sums&) {}
  LANEWISE_DEVICE static void publish_copies() {}
};

template <class T, int kChannels, Gradients kGradients>
using Pass = Backward<T, kChannels, kGradients, PortableProduct<T>>;

template <class T, int kChannels, Gradients kGradients>
__global__ void __launch_bounds__((Pass<T, kChannels, kGradients>::kThreads))
    attention_gradients(BackwardProblem problem) {
  run_pass<Pass<T, kChannels, kGradients>>(problem);
}

template <class T, int kChannels, Gradients... kEach>
Status launch_passes(BackwardProblem& problem, const Context& context) {
  for (const auto run :
       {launch_pass<Pass<T, kChannels, kEach>, attention_gradients<T, kChannels, kEach>>...}) {
    LANEWISE_TRY(run(problem, context));
  }
  return {};
}

template <class T>
Status launch_gradients(BackwardProblem& problem, const Context& context) {
  const AttentionParams& params = problem.params;
  if constexpr (kVendor == Vendor::kNvidia) {
    if (backward_uses_wgmma(params, context.device)) return launch_hopper_backward(problem, context);
    if (backward_is_plain(params, kVendor)) {
      LANEWISE_TRY(launch_plain_backward(problem, context));
      if (!problem.map.ids) return {};
      problem.map.only_scattered = true;
    }
  }
  return with_channels(params.head_size, [&](auto channels) {
    constexpr int kChannels = decltype(channels)::value;
    if constexpr (backward_shape(kVendor, kChannels, /*wgmma=*/false).keys_with_values) {
      return launch_passes<T, kChannels, Gradients::kKeysAndValues, Gradients::kQueries>(problem, context);
    } else {
      return launch_passes<T, kChannels, Gradients::kKeys, Gradients::kValues, Gradients::kQueries>(problem,
                                                                                                    context);
    }
  });
}

template <>
Status launch_gradients<float>(BackwardProblem& problem, const Context& context) {
  return launch_f32_backward(problem, context);
}

constexpr int kSumThreads = 256;

// Adds the splits of dK and dV, in order. A thread takes eight channels.
__global__ void __launch_bounds__(kSumThreads) sum_key_splits(BackwardProblem problem, uint32_t vectors) {
  pdl_wait_and_trigger();
  const AttentionParams& params = problem.params;
  uint32_t rest = blockIdx.x * kSumThreads + thread_id();
  if (rest >= vectors) return;
  const int channel = take_digit(rest, params.head_size / kVectorElements) * kVectorElements;
  const float* parts = problem.partials + int64_t{rest} * problem.grid.splits * params.head_size + channel;
  F32x8 sums{};
#pragma unroll 4
  for (int split = 0; split < problem.grid.splits; ++split)
    add_scaled(sums, 1.0f, *reinterpret_cast<const F32x8*>(parts + split * params.head_size));
  const HeadRows gradient = take_digit(rest, 2) ? problem.grad_v : problem.grad_k;
  const int kv_head = take_digit(rest, params.kv_heads), key = take_digit(rest, params.keys);
  if (params.dtype == DType::kF32)
    return store_channels<float>(address_of<float>(gradient, rest, key, kv_head) + channel, sums);
  store_floats(address_of(gradient, rest, key, kv_head), params.dtype, channel, sums.values);
}

template <class T>
Status backward(const AttentionBackwardParams& given, const Context& context) {
  const AttentionParams& params = given.attention;
  const int64_t rows = int64_t{params.tensor_batch()} * params.queries * params.query_heads;
  BackwardProblem problem{{params, {0, 1, params.query_heads / params.kv_heads}, ScoreScale(params), {}},
                          given.grad_out,
                          given.grad_q,
                          given.grad_k,
                          given.grad_v,
                          context.scratch.allocate<RowTerms>(rows),
                          context.scratch.allocate<float>(rows)};
  LANEWISE_TRY(map_tiles(params, context, problem.grid, problem.map));
  if (rows > 0)
    LANEWISE_TRY(
        launch<find_row_terms<T>>(context, ceil_div(rows, kTermRows), kTermThreads, 0, problem, rows));
  if (given.grad_sinks) {
    LANEWISE_TRY(launch<sum_sink_gradients>(context, params.query_heads, kTermThreads,
                                            kTermThreads / kLanes * sizeof(float), problem,
                                            given.grad_sinks));
  }
  const int splits = problem.grid.splits = backward_splits(params, kVendor, context.device);
  if (splits == 1) return launch_gradients<T>(problem, context);
  const int64_t vectors =
      int64_t{params.tensor_batch()} * params.keys * params.kv_heads * 2 * params.head_size / kVectorElements;
  problem.partials = context.scratch.allocate<float>(vectors * kVectorElements * splits);
  LANEWISE_TRY(launch_gradients<T>(problem, context));
  return launch<sum_key_splits>(context, ceil_div(vectors, kSumThreads), kSumThreads, 0, problem,
                                static_cast<uint32_t>(vectors));
}

}  // namespace lanewise::attention

namespace lanewise {

Status attention_backward(const AttentionBackwardParams& params, const gpu::Context& context) {
  return attention::with_float_type(params.attention.dtype, [&](auto type) {
    return attention::backward<decltype(type)>(params, context);
  });
}

}  // namespace lanewise
