// The GEMM kernel on the portable multiply: mma.sync or WMMA.
#include "linear/gpu/formats.cuh"
#include "linear/gpu/gemm.cuh"
#include "linear/gpu/gemm_stages.cuh"

namespace lanewise::linear_gpu {

using namespace gpu;

template <class T, Kernel kKernel, class Format, Orientation kOrientation>
class Mainloop : public Stages<T, kKernel, Format, kOrientation> {
  using Base = Stages<T, kKernel, Format, kOrientation>;
  using InputTile = typename Base::InputTile;

  static constexpr bool kHasNvidiaMxfp4Rows =
      kVendor == Vendor::kNvidia && std::is_same_v<Format, Mxfp4> && kOrientation == Orientation::kKMajor;
  // These tiles are often mostly empty, and an idle multiply costs as much as a busy one.
  static constexpr bool kSkipsEmptyTiles =
      kKernel == Kernel::kNarrowTile ? kVendor == Vendor::kRdna3 : kIsPlanar<Format>;
  static constexpr int kSkipGrain = kVendor == Vendor::kRdna3 ? 16 : 32;
  // Not for packed weights, where ptxas 13.0 miscompiles the copies.
  static constexpr bool kReadsWeightsOnce = kKernel == Kernel::kNarrowTile && !kIsPacked<Format>;
  // Issuing the copies after the first multiplies keeps the tensor cores busy meanwhile. Not for f16, whose
  // scale bands may multiply a stage several times.
  static constexpr bool kCopiesLate = kHasNvidiaMxfp4Rows && kIsBF16<T>;

 public:
  using Outputs = typename Base::Reader;
  // A group of up to this many inputs takes a loop that stops at its last one, and most experts end in such a
  // group. A full one is faster with no branches. With dense weights, a second loop would spill on Thor.
  static constexpr int kMostInShortLoop = kHasNvidiaMxfp4Rows ? lesser(Base::kInputs, 96) : 0;

  LANEWISE_DEVICE Mainloop(const Projection& projection, const BlockTile& block)
      : loader_(projection, block), weights_(projection, block, warp_id()), count_(block.group.count) {}

  LANEWISE_DEVICE void start(uint32_t stage, int k) {
    loader_.start_weights(stage, k);
    loader_.start_inputs(stage, k);
  }
  LANEWISE_DEVICE void finish(uint32_t stage) { loader_.finish(stage); }

  template <bool kIsShort, class StartCopies>
  LANEWISE_DEVICE void multiply(typename Base::Sums& sums, uint32_t stage, int k, StartCopies start_copies) {
    if constexpr (!kCopiesLate) start_copies();
    const InputTile inputs{{stage}};
    const auto rescale = [&](float factor) {
      LANEWISE_UNROLL
      for (int i = 0; i < Base::kInputs; ++i) sums[i / 8 % 2][i / 16].values[i % 8] *= factor;
    };
    weights_.read(stage + InputTile::kBytes, k, rescale, [&](const FragmentA(&weights)[2][2], int k_offset) {
      if constexpr (kIsShort) {
        multiply_filled(sums, weights, inputs, k_offset);
      } else {
        multiply_inputs(sums, weights, inputs, k_offset);
      }
      if (kCopiesLate && k_offset == 0) start_copies();
    });
  }

 private:
  LANEWISE_DEVICE void multiply_inputs(typename Base::Sums& sums, const FragmentA (&weights)[2][2],
                                       InputTile inputs, int k) const {
    LANEWISE_UNROLL
    for (int j = 0; j < Base::kInputs / 16; ++j) {
      if (kSkipsEmptyTiles && 16 * j >= kSkipGrain && 16 * j / kSkipGrain * kSkipGrain >= count_) continue;
      LANEWISE_UNROLL
      for (int half = 0; half < 2; ++half) {
        const FragmentB input = inputs.template load<FragmentB>(16 * j, k + 16 * half);
        multiply_add<T>(sums[0][j], weights[half][0], input);
        multiply_add<T>(sums[1][j], weights[half][1], input);
      }
      limit_lookahead();
    }
  }

  // Stops at the first 16 inputs that are all absent. It loads ahead, since ptxas cannot across a branch.
  LANEWISE_DEVICE void multiply_filled(typename Base::Sums& sums, const FragmentA (&weights)[2][2],
                                       InputTile inputs, int k) const {
    FragmentB next[2] = {inputs.template load<FragmentB>(0, k), inputs.template load<FragmentB>(0, k + 16)};
    LANEWISE_UNROLL
    for (int j = 0; j < kMostInShortLoop / 16; ++j) {
      if (j > 0 && 16 * j >= count_) break;
      LANEWISE_UNROLL
      for (int half = 0; half < 2; ++half) {
        const FragmentB input = next[half];
        if (16 * j + 16 < kMostInShortLoop)
          next[half] = inputs.template load<FragmentB>(16 * j + 16, k + 16 * half);
        multiply_add<T>(sums[0][j], weights[half][0], input);
        multiply_add<T>(sums[1][j], weights[half][1], input);
      }
    }
  }

  typename Base::template Loader<Base::kThreads, kReadsWeightsOnce> loader_;
  typename Base::Reader weights_;
  int count_;
};

template <class T, Kernel kKernel, class Format, Orientation kOrientation>
__global__ void LANEWISE_BLOCKS_OF((Mainloop<T, kKernel, Format, kOrientation>::kThreads),
                                   (Mainloop<T, kKernel, Format, kOrientation>::kBlocksPerSm))
    linear_gemm(Projection projection) {
  multiply_tile<Mainloop<T, kKernel, Format, kOrientation>>(projection);
}

template <class T, Kernel kKernel, class Format, Orientation kOrientation>
constexpr Launch kLaunch =
    launch_tiles<Mainloop<T, kKernel, Format, kOrientation>, linear_gemm<T, kKernel, Format, kOrientation>>;

template <class T, Kernel kKernel, class Format>
Launch oriented_launch(Orientation orientation) {
  return orientation == Orientation::kKMajor ? kLaunch<T, kKernel, Format, Orientation::kKMajor>
                                             : kLaunch<T, kKernel, Format, Orientation::kNMajor>;
}

Launch gemm_launch(const Projection& projection, Kernel kernel) {
  return with_element_type(projection.dtype, [&](auto type) {
    return with_format(projection.weights.format, [&](auto format) {
      using T = decltype(type);
      using Format = decltype(format);
      return kernel == Kernel::kWideTile
                 ? oriented_launch<T, Kernel::kWideTile, Format>(projection.orientation)
                 : oriented_launch<T, Kernel::kNarrowTile, Format>(projection.orientation);
    });
  });
}

}  // namespace lanewise::linear_gpu
