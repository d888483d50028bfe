// Feeds bring a tiled block's inputs and weights into shared memory, one step of the depth at a time.
// Whatever lies past the depth arrives as zeros.
#pragma once

#include "linear/projection.cuh"

namespace lanewise::linear_gpu {

// The part of the product that a block computes.
struct BlockTile {
  Group group;
  int first_output;
  int first_k, depth;
  int split;
};

// Copies a tile whose source lines run along the depth. A piece covers kPieceDepth of it.
template <class TileType, int kThreads, int kPieceDepth>
class AlongDepthFeed {
 public:
  using Tile = TileType;

  template <class LineStart>
  LANEWISE_DEVICE AlongDepthFeed(const BlockTile& block, int lines, LineStart line_start)
      : depth_left_(block.depth - Copy::piece() * kPieceDepth),
        lines_left_(lines - Copy::line(0)),
        is_full_(lines >= Tile::kLines) {
    LANEWISE_UNROLL
    for (int i = 0; i < Copy::kPieces; ++i) {
      lines_[i] = reinterpret_cast<const gpu::Piece*>(line_start(Copy::line(i))) +
                  block.first_k / kPieceDepth + Copy::piece();
    }
  }

  LANEWISE_DEVICE void start(uint32_t base, int k) {
    LANEWISE_UNROLL
    for (int i = 0; i < Copy::kPieces; ++i)
      copy_.start(Tile{{base}}, i, lines_[i] + static_cast<uint32_t>(k) / kPieceDepth,
                  k < depth_left_ && (is_full_ || i * Copy::kLineStep < lines_left_));
  }

  LANEWISE_DEVICE void finish(uint32_t base) { copy_.finish(Tile{{base}}); }

 private:
  using Copy = gpu::TileCopy<Tile, kThreads>;

  Copy copy_;
  const gpu::Piece* lines_[Copy::kPieces];
  int depth_left_, lines_left_;
  bool is_full_;
};

// Copies a tile that has a source line for each depth.
template <class TileType, int kThreads>
class AcrossDepthFeed {
 public:
  using Tile = TileType;

  template <class PieceStart>
  LANEWISE_DEVICE AcrossDepthFeed(const BlockTile& block, int64_t line_stride, PieceStart piece_start)
      : first_(piece_start(Copy::piece()) + (block.first_k + Copy::line(0)) * line_stride),
        line_stride_(line_stride),
        depth_left_(block.depth - Copy::line(0)) {}

  LANEWISE_DEVICE void start(uint32_t base, int k) {
    LANEWISE_UNROLL
    for (int i = 0; i < Copy::kPieces; ++i) {
      const int ahead = k + i * Copy::kLineStep;
      copy_.start(Tile{{base}}, i, first_ + ahead * line_stride_, ahead < depth_left_);
    }
  }

  LANEWISE_DEVICE void finish(uint32_t base) { copy_.finish(Tile{{base}}); }

 private:
  using Copy = gpu::TileCopy<Tile, kThreads>;

  Copy copy_;
  const uint8_t* first_;
  int64_t line_stride_;
  int depth_left_;
};

}  // namespace lanewise::linear_gpu
