// The tiled kernel's engine for dense and MXFP4 weights, over a Product: the portable multiply, or Hopper's.
#pragma once

#include "linear/tiled.cuh"
#include "linear/weight_feed.cuh"

namespace lanewise::linear_gpu {

template <class T, Kernel kKernel, Layout kLayout, class Product>
class TileEngine : public Product {
 public:
  static constexpr TileShape kShape = tile_shape(gpu::kVendor, kKernel, kLayout);
  static constexpr int kThreads = kShape.threads(), kOutputs = kShape.outputs(), kInputs = kShape.inputs;
  static constexpr int kDepth = kShape.depth, kStages = kShape.stages;
  static constexpr int kBlocksPerProcessor = kShape.blocks_per_processor;

  using InputTile = gpu::RowTile<kInputs, kDepth>;
  using Feed = WeightFeed<T, kLayout, kOutputs, kDepth>;

  static constexpr uint32_t kStageBytes = InputTile::kBytes + Feed::kBytes;
  static constexpr float kUnit = Feed::kUnit;

  LANEWISE_DEVICE TileEngine(const Projection& projection, const BlockTile& block)
      : weights_(projection, block),
        inputs_(block, block.group.count,
                [&](int line) { return projection.input(projection.groups.row(block.group, line)); }),
        count_(block.group.count) {}

  LANEWISE_DEVICE void start(uint32_t stage, int k) {
    weights_.start(stage + InputTile::kBytes, k);
    inputs_.start(stage, k);
  }

  LANEWISE_DEVICE void finish(uint32_t stage) {
    weights_.finish(stage + InputTile::kBytes);
    inputs_.finish(stage);
  }

  LANEWISE_DEVICE void multiply(gpu::Accumulator (&sums)[2][kInputs / 16], uint32_t stage, int k) {
    const auto rescale = [&](float factor) {
      LANEWISE_UNROLL
      for (int i = 0; i < kInputs; ++i) sums[i / 8 % 2][i / 16].values[i % 8] *= factor;
    };
    weights_.decode(stage + InputTile::kBytes, k, rescale, [&](gpu::Lhs(&operands)[2][2], int depth) {
      Product::multiply(sums, operands, InputTile{{stage}}, depth, count_);
    });
  }

  LANEWISE_DEVICE static int output_of(int tile, int line) { return Feed::output_of(tile, line); }

 private:
  Feed weights_;
  AlongDepthFeed<InputTile, kThreads, gpu::kPieceElements> inputs_;
  int count_;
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
