// The tiled linear kernel on the portable multiply.
#include "linear/stages.cuh"
#include "linear/tiled.cuh"

namespace lanewise::linear_gpu {

using namespace gpu;

template <class T, Kernel kKernel, Layout kLayout>
class Engine : public Stages<T, kKernel, kLayout> {
  using Base = Stages<T, kKernel, kLayout>;
  using InputTile = typename Base::InputTile;

  // RDNA3's narrow tile is often mostly empty, and an idle WMMA costs as much as a busy one.
  static constexpr bool kSkipsEmptyTiles = kVendor == Vendor::kRdna3 && kKernel == Kernel::kNarrowTile;
  // Not for MXFP4, where ptxas 13.0 miscompiles the copies.
  static constexpr bool kReadsWeightsOnce = kKernel == Kernel::kNarrowTile && !is_mxfp4(kLayout);

 public:
  using Outputs = typename Base::Reader;

  LANEWISE_DEVICE Engine(const Projection& projection, const BlockTile& block)
      : feed_(projection, block), weights_(projection, block, warp_id()), count_(block.group.count) {}

  LANEWISE_DEVICE void start(uint32_t stage, int k) {
    feed_.start_weights(stage, k);
    feed_.start_inputs(stage, k);
  }
  LANEWISE_DEVICE void finish(uint32_t stage) { feed_.finish(stage); }

  LANEWISE_DEVICE void multiply(typename Base::Sums& sums, uint32_t stage, int k) {
    const InputTile inputs{{stage}};
    const auto rescale = [&](float factor) {
      LANEWISE_UNROLL
      for (int i = 0; i < Base::kInputs; ++i) sums[i / 8 % 2][i / 16].values[i % 8] *= factor;
    };
    weights_.read(stage + InputTile::kBytes, k, rescale, [&](const Lhs(&weights)[2][2], int depth) {
      LANEWISE_UNROLL
      for (int j = 0; j < Base::kInputs / 16; ++j) {
        if (kSkipsEmptyTiles && j > 0 && 16 * j >= count_) continue;
        LANEWISE_UNROLL
        for (int half = 0; half < 2; ++half) {
          const Rhs input = inputs.template load<Rhs>(16 * j, depth + 16 * half);
          multiply_add<T>(sums[0][j], weights[half][0], input);
          multiply_add<T>(sums[1][j], weights[half][1], input);
        }
        limit_lookahead();
      }
    });
  }

 private:
  typename Base::template Feed<Base::kThreads, kReadsWeightsOnce> feed_;
  typename Base::Reader weights_;
  int count_;
};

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
