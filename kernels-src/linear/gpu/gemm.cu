// The GEMM kernel on the portable multiply: mma.sync or WMMA.
#include "linear/gpu/gemm.cuh"
#include "linear/gpu/gemm_stages.cuh"

namespace lanewise::linear_gpu {

using namespace gpu;

template <class T, Kernel kKernel, Layout kLayout>
class Mainloop : public Stages<T, kKernel, kLayout> {
  using Base = Stages<T, kKernel, kLayout>;
  using InputTile = typename Base::InputTile;

  // RDNA3's narrow tile is often mostly empty, and an idle WMMA costs as much as a busy one.
  static constexpr bool kSkipsEmptyTiles = kVendor == Vendor::kRdna3 && kKernel == Kernel::kNarrowTile;
  // Not for MXFP4, where ptxas 13.0 miscompiles the copies.
  static constexpr bool kReadsWeightsOnce = kKernel == Kernel::kNarrowTile && !is_mxfp4(kLayout);

 public:
  using Outputs = typename Base::Reader;

  LANEWISE_DEVICE Mainloop(const Projection& projection, const BlockTile& block)
      : loader_(projection, block), weights_(projection, block, warp_id()), count_(block.group.count) {}

  LANEWISE_DEVICE void start(uint32_t stage, int k) {
    loader_.start_weights(stage, k);
    loader_.start_inputs(stage, k);
  }
  LANEWISE_DEVICE void finish(uint32_t stage) { loader_.finish(stage); }

  LANEWISE_DEVICE void multiply(typename Base::Sums& sums, uint32_t stage, int k) {
    const InputTile inputs{{stage}};
    const auto rescale = [&](float factor) {
      LANEWISE_UNROLL
      for (int i = 0; i < Base::kInputs; ++i) sums[i / 8 % 2][i / 16].values[i % 8] *= factor;
    };
    weights_.read(stage + InputTile::kBytes, k, rescale, [&](const FragmentA(&weights)[2][2], int k_offset) {
      LANEWISE_UNROLL
      for (int j = 0; j < Base::kInputs / 16; ++j) {
        if (kSkipsEmptyTiles && j > 0 && 16 * j >= count_) continue;
        LANEWISE_UNROLL
        for (int half = 0; half < 2; ++half) {
          const FragmentB input = inputs.template load<FragmentB>(16 * j, k_offset + 16 * half);
          multiply_add<T>(sums[0][j], weights[half][0], input);
          multiply_add<T>(sums[1][j], weights[half][1], input);
        }
        limit_lookahead();
      }
    });
  }

 private:
  typename Base::template Loader<Base::kThreads, kReadsWeightsOnce> loader_;
  typename Base::Reader weights_;
  int count_;
};

template <class T, Kernel kKernel, Layout kLayout>
__global__ void LANEWISE_BLOCKS_OF((Mainloop<T, kKernel, kLayout>::kThreads),
                                   (Mainloop<T, kKernel, kLayout>::kBlocksPerSm))
    linear_gemm(Projection projection) {
  multiply_tile<Mainloop<T, kKernel, kLayout>>(projection);
}

template <class T, Kernel kKernel, Layout kLayout>
constexpr Launch kLaunch = launch_tiles<Mainloop<T, kKernel, kLayout>, linear_gemm<T, kKernel, kLayout>>;

Launch gemm_launch(DType dtype, Layout layout, Kernel kernel) {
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
