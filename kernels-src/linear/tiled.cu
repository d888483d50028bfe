// The tiled linear kernel on the portable multiply.
#include "linear/tile_engine.cuh"

namespace lanewise::linear_gpu {

using namespace gpu;

template <class T, bool kSkipsEmptyTiles>
struct PortableProduct {
  static constexpr int kStagesInUse = 1;

  LANEWISE_DEVICE static void publish_copies() {}

  template <int kInputTiles, class InputTile>
  LANEWISE_DEVICE static void multiply(Accumulator (&sums)[2][kInputTiles], const Lhs (&weights)[2][2],
                                       InputTile inputs, int depth, int count) {
    LANEWISE_UNROLL
    for (int j = 0; j < kInputTiles; ++j) {
      if (kSkipsEmptyTiles && j > 0 && 16 * j >= count) continue;
      LANEWISE_UNROLL
      for (int half = 0; half < 2; ++half) {
        const Rhs input = inputs.template load<Rhs>(16 * j, depth + 16 * half);
        multiply_add<T>(sums[0][j], weights[half][0], input);
        multiply_add<T>(sums[1][j], weights[half][1], input);
      }
      limit_lookahead();
    }
  }

  template <class Sums>
  LANEWISE_DEVICE static void settle(Sums&) {}
};

// RDNA3's narrow tile is often mostly empty, and an idle WMMA costs as much as a busy one.
template <class T, Kernel kKernel, Layout kLayout>
using Engine = TileEngine<T, kKernel, kLayout,
                          PortableProduct<T, kVendor == Vendor::kRdna3 && kKernel == Kernel::kNarrowTile>>;

template <class T, Kernel kKernel, Layout kLayout>
__global__ void LANEWISE_BLOCKS_OF((Engine<T, kKernel, kLayout>::kThreads),
                                   (Engine<T, kKernel, kLayout>::kBlocksPerProcessor))
    linear_tile(Projection projection) {
  multiply_tile<Engine<T, kKernel, kLayout>>(projection);
}

template <class T, Kernel kKernel, Layout kLayout>
constexpr Launch kLaunch = launch_tiles<Engine<T, kKernel, kLayout>, linear_tile<T, kKernel, kLayout>>;

Launch tiled_launch(DType dtype, Layout layout, Kernel kernel) {
  return with_element_type(dtype, [&](auto type) {
    return with_layout(layout, [&](auto constant) {
      using T = decltype(type);
      constexpr Layout kLayout = decltype(constant)::value;
      return kernel == Kernel::kWideTile ? kLaunch<T, Kernel::kWideTile, kLayout>
                                         : kLaunch<T, Kernel::kNarrowTile, kLayout>;
    });
  });
}

}  // namespace lanewise::linear_gpu
