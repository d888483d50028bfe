// A tiled block's dense or MXFP4 weights: how they are copied, and how a warp turns them into operands.
// Outputs past the width repeat a real one, and are dropped later.
#pragma once

#include "arch/scale_bands.cuh"
#include "linear/tile_feeds.cuh"

namespace lanewise::linear_gpu {

template <Layout kLayout, int kOutputs, int kDepth>
struct WeightStage {
  static constexpr bool kIsMxfp4 = is_mxfp4(kLayout), kHasRows = has_rows(kLayout);
  static constexpr int kPieceWeights = kIsMxfp4 ? mxfp4::kBlockSize : gpu::kPieceElements;
  static constexpr int kPacking = kPieceWeights / gpu::kPieceElements;

  // MXFP4 codes are copied as they are, four to an element.
  using Tile = std::conditional_t<kHasRows, gpu::RowTile<kOutputs, kDepth / kPacking>,
                                  std::conditional_t<kIsMxfp4, gpu::RowTile<kDepth, kOutputs / kPacking>,
                                                     gpu::ColumnTile<kDepth, kOutputs>>>;

  LANEWISE_DEVICE static int stored(const Projection& projection, const BlockTile& block, int output) {
    const int index = block.first_output + output;
    return index < projection.width
               ? projection.stored_index(pair_of(projection, index), side_of(projection, index))
               : 0;
  }

  template <int kThreads, bool kIsReadOnce>
  using Feed = std::conditional_t<kHasRows, AlongDepthFeed<Tile, kThreads, kPieceWeights, kIsReadOnce>,
                                  AcrossDepthFeed<Tile, kThreads, kIsReadOnce>>;

  template <int kThreads, bool kIsReadOnce>
  LANEWISE_DEVICE static Feed<kThreads, kIsReadOnce> feed(const Projection& projection,
                                                          const BlockTile& block) {
    const int64_t line_stride = projection.weights.line_stride;
    const uint8_t* data = projection.weights.data + block.group.expert * projection.weights.expert_stride;
    if constexpr (kHasRows) {
      return {block, kOutputs,
              [&](int line) { return data + stored(projection, block, line) * line_stride; }};
    } else {
      return {block, line_stride, [&](int piece) {
                return data +
                       stored(projection, block, piece * kPieceWeights) / kPieceWeights * gpu::kPieceBytes;
              }};
    }
  }
};

// read(base, k, rescale, use) calls use(operands, depth) for each 32 of depth. Stages come in order.
template <class T, Layout kLayout, int kOutputs, int kDepth>
class DenseReader {
 public:
  static constexpr float kUnit = 1.0f;

  LANEWISE_DEVICE DenseReader(const Projection&, const BlockTile&, int warp)
      : first_line_(warp * kWarpOutputs) {}

  // Which of the warp's outputs a line of one of its two tiles is.
  LANEWISE_DEVICE static int output_of(int tile, int line) { return 16 * tile + line; }

  template <class Rescale, class Use>
  LANEWISE_DEVICE void read(uint32_t base, int, Rescale, Use use) {
    const typename WeightStage<kLayout, kOutputs, kDepth>::Tile tile{{base}};
    LANEWISE_UNROLL
    for (int depth = 0; depth < kDepth; depth += 32) {
      gpu::Lhs operands[2][2];
      LANEWISE_UNROLL
      for (int i = 0; i < 4; ++i) {
        operands[i / 2][i % 2] = tile.template load<gpu::Lhs>(first_line_ + i % 2 * 16, depth + i / 2 * 16);
      }
      use(operands, depth);
    }
  }

 private:
  int first_line_;
};

// Scales have no alignment, so they skip shared memory: each lane fetches its own, a stage ahead.
template <class T, Layout kLayout, int kOutputs, int kDepth, bool kFeedsWgmma>
class Mxfp4Reader {
  using Stage = WeightStage<kLayout, kOutputs, kDepth>;
  using Decoder = std::conditional_t<Stage::kHasRows, gpu::Mxfp4RowDecoder<T, kDepth, kFeedsWgmma>,
                                     gpu::Mxfp4ColumnDecoder<T, kDepth>>;
  static constexpr int kScales = Decoder::kScales;

 public:
  static constexpr float kUnit = gpu::ScaleBands<T>::kUnit;

  LANEWISE_DEVICE Mxfp4Reader(const Projection& projection, const BlockTile& block, int warp)
      : warp_(warp), depth_(block.depth), scale_stride_(projection.weights.scale_line_stride) {
    const uint8_t* scales =
        projection.weights.scales + block.group.expert * projection.weights.scale_expert_stride;
    LANEWISE_UNROLL
    for (int i = 0; i < kScales; ++i) {
      if constexpr (Stage::kHasRows) {
        scales_[i] =
            scales +
            Stage::stored(projection, block, warp * kWarpOutputs + Decoder::scale_line(i)) * scale_stride_ +
            block.first_k / mxfp4::kBlockSize + Decoder::scale_block(i);
      } else {
        scales_[i] = scales + (block.first_k + Decoder::scale_line(i)) * scale_stride_ +
                     Stage::stored(projection, block, warp * kWarpOutputs) / mxfp4::kBlockSize;
      }
    }
    load_scales(0);
  }

  LANEWISE_DEVICE static int output_of(int tile, int line) {
    if constexpr (!Stage::kHasRows) return Decoder::code_of(tile, line);
    return 16 * tile + line;
  }

  template <class Rescale, class Use>
  LANEWISE_DEVICE void read(uint32_t base, int k, Rescale rescale, Use use) {
    const typename Stage::Tile tile{{base}};
    uint32_t scales[kScales];
    LANEWISE_UNROLL
    for (int i = 0; i < kScales; ++i) scales[i] = next_scales_[i];
    gpu::ScaleBands<T>::for_each(scales, rescale, [&](const float (&factors)[kScales]) {
      const Decoder decoder(tile, warp_, scales, factors);
      load_scales(k + kDepth);
      decoder.decode(use);
    });
  }

 private:
  LANEWISE_DEVICE void load_scales(int k) {
    LANEWISE_UNROLL
    for (int i = 0; i < kScales; ++i) {
      if constexpr (Stage::kHasRows) {
        const bool present = k + Decoder::scale_block(i) * mxfp4::kBlockSize < depth_;
        next_scales_[i] =
            present ? gpu::load_byte(scales_[i] + static_cast<uint32_t>(k) / mxfp4::kBlockSize) : 0;
      } else {
        next_scales_[i] =
            k + Decoder::scale_line(i) < depth_ ? gpu::load_byte(scales_[i] + k * scale_stride_) : 0;
      }
    }
  }

  int warp_, depth_;
  int64_t scale_stride_;
  const uint8_t* scales_[kScales];
  uint32_t next_scales_[kScales];
};

}  // namespace lanewise::linear_gpu
