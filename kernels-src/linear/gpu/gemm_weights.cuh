// A GEMM block's weights: how they are copied, and how a warp turns them into fragments.
// Outputs past N read valid weights, and the epilogue drops them.
#pragma once

#include "linear/gpu/planar_loader.cuh"

namespace lanewise::linear_gpu {

template <class T, class FormatType, Orientation kOrientation, int kSizeN, int kSizeK>
struct WeightStage {
  using Format = FormatType;
  using Order = typename Format::InputOrder;
  static constexpr bool kIsKMajor = kOrientation == Orientation::kKMajor;
  static constexpr int kOutputs = kSizeN, kTileK = kSizeK;
  static constexpr int kVectorWeights = gpu::kVectorWeights<Format>, kPacking = gpu::kPacking<Format>;

  // MXFP4's codes are copied undecoded, kPacking to a 16-bit element.
  using Tile = std::conditional_t<
      kIsKMajor, gpu::KMajorTile<kOutputs, kTileK / kPacking>,
      std::conditional_t<gpu::kIsPacked<Format>, gpu::KMajorTile<kTileK, kOutputs / kPacking>,
                         gpu::MnMajorTile<kTileK, kOutputs>>>;

  LANEWISE_DEVICE static int stored(const Projection& projection, const BlockTile& block, int output) {
    const int index = block.first_output + output;
    return index < projection.size_n
               ? projection.stored_index_at<Order>(pair_of(projection, index), side_of(projection, index))
               : 0;
  }

  template <int kThreads, bool kIsReadOnce>
  using Loader = std::conditional_t<
      gpu::kIsPlanar<Format>, PlanarLoader<T, WeightStage, kThreads>,
      std::conditional_t<kIsKMajor, KMajorLoader<Tile, kThreads, kVectorWeights, kIsReadOnce>,
                         NMajorLoader<Tile, kThreads, kIsReadOnce>>>;

  template <int kThreads, bool kIsReadOnce>
  LANEWISE_DEVICE static Loader<kThreads, kIsReadOnce> loader(const Projection& projection,
                                                              const BlockTile& block) {
    const int64_t row_stride = projection.weights.row_stride;
    const uint8_t* data = projection.weights.data + block.group.expert * projection.weights.expert_stride;
    if constexpr (gpu::kIsPlanar<Format>) {
      return {projection, block};
    } else if constexpr (kIsKMajor) {
      return {block, kOutputs, [&](int row) { return data + stored(projection, block, row) * row_stride; }};
    } else {
      return {block, row_stride, [&](int vector) {
                return data + stored(projection, block, vector * kVectorWeights) / kVectorWeights *
                                  gpu::kVectorBytes;
              }};
    }
  }
};

// A reader's read(base, k, rescale, use) calls use(fragments, k_offset) for each 32 of a stage's K. Stages
// must be read in order.
template <class Stage>
class DenseReader {
 public:
  using Order = typename Stage::Order;
  static constexpr float kUnit = 1.0f;

  LANEWISE_DEVICE DenseReader(const Projection&, const BlockTile&, int warp)
      : first_row_(warp * kWarpOutputs) {}

  // Which of the warp's 32 outputs is in this row of fragment `tile`.
  LANEWISE_DEVICE static int output_of(int tile, int row) { return 16 * tile + row; }

  template <class Rescale, class Use>
  LANEWISE_DEVICE void read(uint32_t base, int, Rescale, Use use) {
    const typename Stage::Tile tile{{base}};
    LANEWISE_UNROLL
    for (int k = 0; k < Stage::kTileK; k += 32) {
      gpu::FragmentA fragments[2][2];
      LANEWISE_UNROLL
      for (int i = 0; i < 4; ++i) {
        fragments[i / 2][i % 2] = tile.template load<gpu::FragmentA>(first_row_ + i % 2 * 16, k + i / 2 * 16);
      }
      use(fragments, k);
    }
  }

 private:
  int first_row_;
};

// Scales have no alignment, so they bypass shared memory: each lane loads its own, one stage ahead.
template <class T, class Stage, bool kFeedsWgmma>
class PackedReader {
  using Format = typename Stage::Format;
  using Bands = typename Format::template ScaleBands<T>;
  using Decoder = std::conditional_t<Stage::kIsKMajor,
                                     typename Format::template KMajorDecoder<T, Stage::kTileK, kFeedsWgmma>,
                                     typename Format::template NMajorDecoder<T, Stage::kTileK>>;
  static constexpr int kScales = Decoder::kScales;
  static constexpr int kBlockSize = Format::kBlockSize, kScaleBytes = Format::kScaleBytes;

 public:
  using Order = typename Stage::Order;
  static constexpr float kUnit = Bands::kUnit;

  LANEWISE_DEVICE PackedReader(const Projection& projection, const BlockTile& block, int warp)
      : warp_(warp), size_k_(block.size_k), scale_stride_(projection.weights.scale_row_stride) {
    const uint8_t* scales =
        projection.weights.scales + block.group.expert * projection.weights.scale_expert_stride;
    LANEWISE_UNROLL
    for (int i = 0; i < kScales; ++i) {
      if constexpr (Stage::kIsKMajor) {
        scales_[i] =
            scales +
            Stage::stored(projection, block, warp * kWarpOutputs + Decoder::scale_row(i)) * scale_stride_ +
            block.first_k / kBlockSize * kScaleBytes + Decoder::scale_block(i) * kScaleBytes;
      } else {
        scales_[i] = scales + (block.first_k + Decoder::scale_row(i)) * scale_stride_ +
                     Stage::stored(projection, block, warp * kWarpOutputs) / kBlockSize * kScaleBytes;
      }
    }
    load_scales(0);
  }

  LANEWISE_DEVICE static int output_of(int tile, int row) {
    if constexpr (!Stage::kIsKMajor) return Decoder::code_of(tile, row);
    return 16 * tile + row;
  }

  template <class Rescale, class Use>
  LANEWISE_DEVICE void read(uint32_t base, int k, Rescale rescale, Use use) {
    const typename Stage::Tile tile{{base}};
    uint32_t scales[kScales];
    LANEWISE_UNROLL
    for (int i = 0; i < kScales; ++i) scales[i] = next_scales_[i];
    Bands::for_each(scales, rescale, [&](const float (&factors)[kScales]) {
      const Decoder decoder(tile, warp_, scales, factors);
      load_scales(k + Stage::kTileK);
      decoder.decode(use);
    });
  }

 private:
  LANEWISE_DEVICE void load_scales(int k) {
    LANEWISE_UNROLL
    for (int i = 0; i < kScales; ++i) {
      if constexpr (Stage::kIsKMajor) {
        const bool present = k + Decoder::scale_block(i) * kBlockSize < size_k_;
        next_scales_[i] =
            present ? Format::load_scale(scales_[i] + static_cast<uint32_t>(k) / kBlockSize * kScaleBytes)
                    : 0;
      } else {
        next_scales_[i] =
            k + Decoder::scale_row(i) < size_k_ ? Format::load_scale(scales_[i] + k * scale_stride_) : 0;
      }
    }
  }

  int warp_, size_k_;
  int64_t scale_stride_;
  const uint8_t* scales_[kScales];
  uint32_t next_scales_[kScales];
};

}  // namespace lanewise::linear_gpu
