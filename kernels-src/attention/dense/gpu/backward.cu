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
  pdl_wait_and_trigger();
  Pass<T, kChannels, kGradients>(problem).run();
}

template <class T, int kChannels, Gradients... kEach>
Status launch_passes(const BackwardProblem& problem, const Context& context) {
  for (const auto run :
       {launch_pass<Pass<T, kChannels, kEach>, kEach, attention_gradients<T, kChannels, kEach>>...}) {
    LANEWISE_TRY(run(problem, context));
  }
  return {};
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
  if constexpr (kVendor == Vendor::kNvidia) {
    if (backward_uses_wgmma(params, context.device)) return launch_hopper_backward(problem, context);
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

}  // namespace lanewise::attention

namespace lanewise {

Status attention_backward(const AttentionBackwardParams& params, const gpu::Context& context) {
  return gpu::with_element_type(params.attention.dtype, [&](auto type) {
    return attention::backward<decltype(type)>(params, context);
  });
}

}  // namespace lanewise
