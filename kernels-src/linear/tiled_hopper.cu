// The tiled linear kernel on wgmma, for bf16.
#include "arch/hopper/wgmma.cuh"
#include "linear/tile_engine.cuh"

namespace lanewise::linear_gpu {

using namespace gpu;

// One batch stays in flight while the next weights are decoded, even across the block's barrier. So the
// previous stage is still being read when a step begins.
struct HopperProduct {
  static constexpr int kStagesInUse = 2;

  LANEWISE_DEVICE static void publish_copies() { wgmma::publish_shared(); }

  template <int kInputTiles, class InputTile>
  LANEWISE_DEVICE static void multiply(Accumulator (&sums)[2][kInputTiles], Lhs (&weights)[2][2],
                                       InputTile inputs, int depth, int) {
    LANEWISE_UNROLL
    for (int i = 0; i < 4; ++i) wgmma::pin(weights[i / 2][i % 2]);
    wgmma::begin();
    LANEWISE_UNROLL
    for (int i = 0; i < 4; ++i) {
      wgmma::multiply_add(sums[i % 2], weights[i / 2][i % 2], wgmma::describe(inputs, depth + i / 2 * 16));
    }
    wgmma::commit();
    wgmma::wait<1>();
  }

  template <int kInputTiles>
  LANEWISE_DEVICE static void settle(Accumulator (&sums)[2][kInputTiles]) {
    wgmma::wait<0>();
    LANEWISE_UNROLL
    for (int i = 0; i < 2 * kInputTiles; ++i) wgmma::pin(sums[i % 2][i / 2]);
  }
};

template <Kernel kKernel, Layout kLayout>
using HopperEngine = TileEngine<BF16, kKernel, kLayout, HopperProduct>;

template <Kernel kKernel, Layout kLayout>
__global__ void LANEWISE_BLOCKS_OF((HopperEngine<kKernel, kLayout>::kThreads),
                                   (HopperEngine<kKernel, kLayout>::kBlocksPerProcessor))
    linear_tile_hopper(Projection projection) {
#if LANEWISE_HAS_WGMMA
  multiply_tile<HopperEngine<kKernel, kLayout>>(projection);
#endif
}

template <Kernel kKernel, Layout kLayout>
constexpr Launch kHopperLaunch =
    launch_tiles<HopperEngine<kKernel, kLayout>, linear_tile_hopper<kKernel, kLayout>>;

Launch hopper_tiled_launch(Layout layout, Kernel kernel) {
  if (kernel == Kernel::kHopperNarrowTile)
    return kHopperLaunch<Kernel::kHopperNarrowTile, Layout::kMxfp4Rows>;
  return with_layout(layout, [](auto constant) {
    return kHopperLaunch<Kernel::kHopperWideTile, decltype(constant)::value>;
  });
}

}  // namespace lanewise::linear_gpu
