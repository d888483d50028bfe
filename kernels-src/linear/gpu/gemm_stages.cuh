// A pipeline stage of the GEMM kernel: a tile of inputs, then one of weights.
#pragma once

#include "linear/gpu/formats.cuh"
#include "linear/gpu/gemm_weights.cuh"

namespace lanewise::linear_gpu {

template <class T, Kernel kKernel, class Format, Orientation kOrientation>
struct Stages {
  static constexpr TileShape kShape = tile_shape(gpu::kVendor, kKernel, kWeightFormat<Format>, kOrientation);
  static constexpr int kThreads = kShape.threads(), kOutputs = kShape.outputs(), kInputs = kShape.inputs;
  static constexpr int kTileK = kShape.size_k, kStages = kShape.stages;
  static constexpr int kBlocksPerSm = kShape.blocks_per_sm;

  using InputTile = gpu::KMajorTile<kInputs, kTileK>;
  using Weights = WeightStage<T, Format, kOrientation, kOutputs, kTileK>;
  using Reader = std::conditional_t<gpu::kIsPacked<Format>, PackedReader<T, Weights, is_hopper(kKernel)>,
                                    DenseReader<Weights>>;
  using Sums = gpu::Accumulator[2][kInputs / 16];

  static constexpr uint32_t kStageBytes = InputTile::kBytes + Weights::Tile::kBytes;

  // Fills stages, with the block's first kCopyThreads threads.
  template <int kCopyThreads, bool kReadsWeightsOnce = false>
  class Loader {
   public:
    LANEWISE_DEVICE Loader(const Projection& projection, const BlockTile& block)
        : weights_(Weights::template loader<kCopyThreads, kReadsWeightsOnce>(projection, block)),
          inputs_(projection, block) {}

    LANEWISE_DEVICE void start_weights(uint32_t stage, int k) {
      weights_.start(stage + InputTile::kBytes, k);
    }
    LANEWISE_DEVICE void start_inputs(uint32_t stage, int k) { inputs_.start(stage, k); }

    LANEWISE_DEVICE void finish(uint32_t stage) {
      weights_.finish(stage + InputTile::kBytes);
      inputs_.finish(stage);
    }

   private:
    typename Weights::template Loader<kCopyThreads, kReadsWeightsOnce> weights_;
    KMajorLoader<InputTile, kCopyThreads, gpu::kVectorElements> inputs_;
  };
};

}  // namespace lanewise::linear_gpu
