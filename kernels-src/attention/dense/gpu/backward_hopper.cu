// Attention backward on wgmma. A block is one warpgroup, and two blocks share an SM, so one's exponentials
// overlap the other's multiplies.
#include "arch/hopper/wgmma.cuh"
#include "attention/dense/gpu/backward.cuh"

namespace lanewise::attention {

using namespace gpu;

template <class T>
struct HopperProduct {
  static constexpr bool kIsWgmma = true;

  template <int kTiles, class Own, class Other>
  LANEWISE_DEVICE static void multiply(Accumulator (&scores)[kTiles], Own own, int, Other other) {
    wgmma::begin();
    wgmma::multiply_add<T, false>(scores, wgmma::describe(own, 0), wgmma::describe(other, 0));
    LANEWISE_UNROLL
    for (int channel = 16; channel < Other::kColumns; channel += 16) {
      wgmma::multiply_add<T>(scores, wgmma::describe(own, channel), wgmma::describe(other, channel));
    }
    wgmma::commit();
  }

  template <int kChannelTiles, int kTiles, class Other>
  LANEWISE_DEVICE static void accumulate(Accumulator (&sums)[kChannelTiles],
                                         const Accumulator (&probs)[kTiles], Other other) {
    FragmentA rounded[kTiles];
    LANEWISE_UNROLL
    for (int j = 0; j < kTiles; ++j) rounded[j] = to_fragment_a<T>(probs[j]);
    wgmma::begin(rounded, sums);
    LANEWISE_UNROLL
    for (int j = 0; j < kTiles; ++j) wgmma::multiply_add<T>(sums, rounded[j], wgmma::describe(other, 16 * j));
    wgmma::commit();
  }

  template <class Sums>
  LANEWISE_DEVICE static void settle(Sums& sums) {
    wgmma::wait<0>(sums);
  }

  LANEWISE_DEVICE static void publish_copies() { wgmma::fence_async_proxy(); }
};

template <class T, int kChannels, Gradients kGradients>
using HopperPass = Backward<T, kChannels, kGradients, HopperProduct<T>>;

template <class T, int kChannels, Gradients kGradients>
__global__ void __launch_bounds__((HopperPass<T, kChannels, kGradients>::kThreads), 2)
    attention_gradients_hopper(BackwardProblem problem) {
#if LANEWISE_HAS_WGMMA
  run_pass<HopperPass<T, kChannels, kGradients>>(problem);
#endif
}

template <class T, int kChannels>
Status launch_hopper_passes(BackwardProblem& problem, const Context& context) {
  const auto run = [&](auto gradients) {
    constexpr Gradients kGradients = decltype(gradients)::value;
    return launch_pass<HopperPass<T, kChannels, kGradients>,
                       attention_gradients_hopper<T, kChannels, kGradients>>(problem, context);
  };
  LANEWISE_TRY(run(std::integral_constant<Gradients, Gradients::kKeysAndValues>{}));
  return run(std::integral_constant<Gradients, Gradients::kQueries>{});
}

Status launch_hopper_backward(BackwardProblem& problem, const Context& context) {
  return with_element_type(problem.params.dtype, [&](auto type) {
    using T = decltype(type);
    return (problem.params.head_size <= 64 ? launch_hopper_passes<T, 64>
                                           : launch_hopper_passes<T, 128>)(problem, context);
  });
}

}  // namespace lanewise::attention
