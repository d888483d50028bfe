// A tiled block's dense or MXFP4 weights: how they are copied, and how a warp turns them into operands.
// Outputs past the width repeat a real one, and are dropped later.
#pragma once

#include "arch/scale_bands.cuh"
#include "linear/tile_feeds.cuh"

namespace lanewise::linear_gpu {

// decode(base, k, rescale, use) calls use(operands, depth) for each 32 of the stage's depth, in order of k.
template <class T, Layout kLayout, int kOutputs, int kDepth>
class WeightFeed {
  static constexpr bool kIsMxfp4 = is_mxfp4(kLayout), kHasRows = has_rows(kLayout);
  static constexpr int kThreads = kOutputs / kWarpOutputs * gpu::kLanes;
  static constexpr int kPieceWeights = kIsMxfp4 ? mxfp4::kBlockSize : gpu::kPieceElements;
  static constexpr int kPacking = kPieceWeights / gpu::kPieceElements;

  // MXFP4 codes are copied as they are, four to an element.
  using Tile = std::conditional_t<kHasRows, gpu::RowTile<kOutputs, kDepth / kPacking>,
                                  std::conditional_t<kIsMxfp4, gpu::RowTile<kDepth, kOutputs / kPacking>,
                                                     gpu::ColumnTile<kDepth, kOutputs>>>;
  using Feed = std::conditional_t<kHasRows, AlongDepthFeed<Tile, kThreads, kPieceWeights>,
                                  AcrossDepthFeed<Tile, kThreads>>;
  using Decoder =
      std::conditional_t<kHasRows, gpu::Mxfp4RowDecoder<T, kDepth>, gpu::Mxfp4ColumnDecoder<T, kDepth>>;

  static constexpr int scale_count() {
    if constexpr (kIsMxfp4) return Decoder::kScales;
    return 1;
  }
  static constexpr int kScales = scale_count();

 public:
  static constexpr uint32_t kBytes = Tile::kBytes;
  static constexpr float kUnit = kIsMxfp4 ? gpu::ScaleBands<T>::kUnit : 1.0f;

  LANEWISE_DEVICE WeightFeed(const Projection& projection, const BlockTile& block)
      : feed_(make_feed(projection, block)),
        depth_(block.depth),
        scale_stride_(projection.weights.scale_line_stride) {
    if constexpr (kIsMxfp4) {
      const uint8_t* scales =
          projection.weights.scales + block.group.expert * projection.weights.scale_expert_stride;
      LANEWISE_UNROLL
      for (int i = 0; i < kScales; ++i) {
        if constexpr (kHasRows) {
          scales_[i] = scales +
                       stored(projection, block, first_line() + Decoder::scale_line(i)) * scale_stride_ +
                       block.first_k / mxfp4::kBlockSize + Decoder::scale_block(i);
        } else {
          scales_[i] = scales + (block.first_k + Decoder::scale_line(i)) * scale_stride_ +
                       stored(projection, block, first_line()) / mxfp4::kBlockSize;
        }
      }
      load_scales(0);
    }
  }

  LANEWISE_DEVICE void start(uint32_t base, int k) { feed_.start(base, k); }
  LANEWISE_DEVICE void finish(uint32_t base) { feed_.finish(base); }

  // Which of the warp's outputs a line of one of its two tiles is.
  LANEWISE_DEVICE static int output_of(int tile, int line) {
    if constexpr (kLayout == Layout::kMxfp4Columns) return Decoder::code_of(tile, line);
    return 16 * tile + line;
  }

  template <class Rescale, class Use>
  LANEWISE_DEVICE void decode(uint32_t base, int k, Rescale rescale, Use use) {
    const Tile tile{{base}};
    if constexpr (kIsMxfp4) {
      uint32_t scales[kScales];
      LANEWISE_UNROLL
      for (int i = 0; i < kScales; ++i) scales[i] = next_scales_[i];
      load_scales(k + kDepth);
      gpu::ScaleBands<T>::for_each(scales, rescale, [&](const float (&factors)[kScales]) {
        const Decoder decoder(factors);
        LANEWISE_UNROLL
        for (int depth = 0; depth < kDepth; depth += 32) {
          gpu::Lhs operands[2][2];
          if constexpr (kHasRows) {
            decoder.load(operands, tile, first_line(), depth / 32);
          } else {
            decoder.load(operands, tile, gpu::warp_id(), depth);
          }
          use(operands, depth);
        }
      });
    } else {
      LANEWISE_UNROLL
      for (int depth = 0; depth < kDepth; depth += 32) {
        gpu::Lhs operands[2][2];
        LANEWISE_UNROLL
        for (int i = 0; i < 4; ++i) {
          operands[i / 2][i % 2] =
              tile.template load<gpu::Lhs>(first_line() + i % 2 * 16, depth + i / 2 * 16);
        }
        use(operands, depth);
      }
    }
  }

 private:
  LANEWISE_DEVICE static int first_line() { return gpu::warp_id() * kWarpOutputs; }

  LANEWISE_DEVICE static int stored(const Projection& projection, const BlockTile& block, int output) {
    const int index = block.first_output + output;
    return index < projection.width ? projection.stored_index(index) : 0;
  }

  LANEWISE_DEVICE static Feed make_feed(const Projection& projection, const BlockTile& block) {
    const int64_t line_stride = projection.weights.line_stride;
    const uint8_t* data = projection.weights.data + block.group.expert * projection.weights.expert_stride;
    if constexpr (kHasRows) {
      return Feed(block, kOutputs,
                  [&](int line) { return data + stored(projection, block, line) * line_stride; });
    } else {
      return Feed(block, line_stride, [&](int piece) {
        return data + stored(projection, block, piece * kPieceWeights) / kPieceWeights * gpu::kPieceBytes;
      });
    }
  }

  // Scales have no alignment, so they skip shared memory: each lane fetches its own, a step ahead.
  LANEWISE_DEVICE void load_scales(int k) {
    LANEWISE_UNROLL
    for (int i = 0; i < kScales; ++i) {
      if constexpr (kHasRows) {
        const bool present = k + Decoder::scale_block(i) * mxfp4::kBlockSize < depth_;
        next_scales_[i] =
            present ? gpu::load_byte(scales_[i] + static_cast<uint32_t>(k) / mxfp4::kBlockSize) : 0;
      } else {
        next_scales_[i] =
            k + Decoder::scale_line(i) < depth_ ? gpu::load_byte(scales_[i] + k * scale_stride_) : 0;
      }
    }
  }

  Feed feed_;
  int depth_;
  int64_t scale_stride_;
  const uint8_t* scales_[kScales];
  uint32_t next_scales_[kScales];
};

}  // namespace lanewise::linear_gpu
