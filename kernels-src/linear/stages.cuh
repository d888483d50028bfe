// A stage of the tiled kernel for dense or MXFP4 weights: one step of the inputs, then of the weights.
#pragma once

#include "linear/weight_feed.cuh"

namespace lanewise::linear_gpu {

template <class T, Kernel kKernel, Layout kLayout>
struct Stages {
  static constexpr TileShape kShape = tile_shape(gpu::kVendor, kKernel, kLayout);
  static constexpr int kThreads = kShape.threads(), kOutputs = kShape.outputs(), kInputs = kShape.inputs;
  static constexpr int kDepth = kShape.depth, kStages = kShape.stages;
  static constexpr int kBlocksPerProcessor = kShape.blocks_per_processor;

  using InputTile = gpu::RowTile<kInputs, kDepth>;
  using Weights = WeightStage<kLayout, kOutputs, kDepth>;
  using Reader =
      std::conditional_t<is_mxfp4(kLayout), Mxfp4Reader<T, kLayout, kOutputs, kDepth, is_hopper(kKernel)>,
                         DenseReader<T, kLayout, kOutputs, kDepth>>;
  using Sums = gpu::Accumulator[2][kInputs / 16];

  static constexpr uint32_t kStageBytes = InputTile::kBytes + Weights::Tile::kBytes;

  // Fills stages, with the block's first kCopyThreads threads.
  template <int kCopyThreads, bool kReadsWeightsOnce = false>
  class Feed {
   public:
    LANEWISE_DEVICE Feed(const Projection& projection, const BlockTile& block)
        : weights_(Weights::template feed<kCopyThreads, kReadsWeightsOnce>(projection, block)),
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
    typename Weights::template Feed<kCopyThreads, kReadsWeightsOnce> weights_;
    AlongDepthFeed<InputTile, kCopyThreads, gpu::kPieceElements> inputs_;
  };
};

// Calls body with the layout as a compile-time constant.
template <class Body>
auto with_layout(Layout layout, Body body) {
  switch (layout) {
    case Layout::kDenseRows: return body(std::integral_constant<Layout, Layout::kDenseRows>{});
    case Layout::kDenseColumns: return body(std::integral_constant<Layout, Layout::kDenseColumns>{});
    case Layout::kMxfp4Rows: return body(std::integral_constant<Layout, Layout::kMxfp4Rows>{});
    default: return body(std::integral_constant<Layout, Layout::kMxfp4Columns>{});
  }
}

}  // namespace lanewise::linear_gpu
