// The gradient of experts' weights on wgmma, for bf16. A block is one warpgroup, which copies while it
// multiplies.
#include "arch/hopper/wgmma.cuh"
#include "moe/gpu/weight_gradient.cuh"

namespace lanewise::moe {

__global__ void __launch_bounds__(kThreads, 2)
    weight_gradient_gemm_hopper(WeightGradientParams params, SlotList list, int run) {
#if LANEWISE_HAS_WGMMA
  sum_tiles<BF16>(params, list, run, [](Sums& sums, GradTile grads, InputTile inputs, auto start_copies) {
    wgmma::fence_async_proxy();
    FragmentA fragments[2 * kStageSlots / 16];
    LANEWISE_UNROLL
    for (int i = 0; i < 2 * kStageSlots / 16; ++i)
      fragments[i] = grads.load<FragmentA>(32 * warp_id() + i % 2 * 16, i / 2 * 16);
    wgmma::begin(fragments, sums);
    LANEWISE_UNROLL
    for (int i = 0; i < 2 * kStageSlots / 16; ++i)
      wgmma::multiply_add<BF16>(sums[i % 2], fragments[i], wgmma::describe(inputs, i / 2 * 16));
    wgmma::commit();
    start_copies();
    wgmma::wait<0>(sums);
  });
#endif
}

Status launch_hopper_runs(const WeightGradientParams& params, SlotList list, const Context& context) {
  return launch_runs<weight_gradient_gemm_hopper>(params, list, context);
}

}  // namespace lanewise::moe
