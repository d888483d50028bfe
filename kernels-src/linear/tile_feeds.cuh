// Feeds bring a tiled block's inputs and weights into shared memory, one step of the depth at a time, in
// order. Whatever lies past the depth arrives as zeros.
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

// A warp's outputs must hold whole pairs, and a piece must not mix gates with ups that are stored apart from
// them. Such a tile has eight gates, then their ups, and so on.
LANEWISE_DEVICE int index_of(const Projection& projection, int pair, int side) {
  return projection.pairs_apart() ? pair / 8 * 16 + side * 8 + pair % 8 : 2 * pair + side;
}

LANEWISE_DEVICE int pair_of(const Projection& projection, uint32_t index) {
  return projection.pairs_apart() ? index / 16 * 8 + index % 8 : index / 2;
}

LANEWISE_DEVICE int side_of(const Projection& projection, uint32_t index) {
  return (projection.pairs_apart() ? index / 8 : index) % 2;
}

// Copies a tile whose source lines run along the depth. A piece covers kPieceDepth of it.
template <class TileType, int kThreads, int kPieceDepth, bool kIsReadOnce = false>
class AlongDepthFeed {
 public:
  using Tile = TileType;

  template <class LineStart>
  LANEWISE_DEVICE AlongDepthFeed(const BlockTile& block, int lines, LineStart line_start)
      : depth_(block.depth), lines_(lines) {
    LANEWISE_UNROLL
    for (int i = 0; i < Copy::kOwnLines; ++i) {
      next_[i] = reinterpret_cast<const gpu::Piece*>(line_start(Copy::line(i * Copy::kPanels))) +
                 block.first_k / kPieceDepth + Copy::piece(0);
    }
  }

  // The group's inputs.
  LANEWISE_DEVICE AlongDepthFeed(const Projection& projection, const BlockTile& block)
      : AlongDepthFeed(block, block.group.count, [&](int line) {
          return projection.x +
                 projection.input_index(projection.groups.row(block.group, line)) * projection.x_stride;
        }) {}

  LANEWISE_DEVICE void start(uint32_t base, int k) {
    const auto copy_where = [&](auto present) {
      LANEWISE_UNROLL
      for (int i = 0; i < Copy::kPieces; ++i) {
        copy_.start(Tile{{base}}, i, next_[i / Copy::kPanels] + i % Copy::kPanels * Copy::kAcross,
                    present(i));
      }
    };
    if (lines_ == Tile::kLines && k + static_cast<int>(Tile::kLinePieces) * kPieceDepth <= depth_) {
      copy_where([](int) { return true; });
    } else {
      copy_where([&](int i) { return Copy::line(i) < lines_ && k + Copy::piece(i) * kPieceDepth < depth_; });
    }
    // Each address has a register of its own. Sharing one, each copy would wait for the last to read it.
    LANEWISE_UNROLL
    for (const gpu::Piece*& next : next_) next = gpu::unhoisted(next + Tile::kLinePieces);
  }

  LANEWISE_DEVICE void finish(uint32_t base) { copy_.finish(Tile{{base}}); }

 private:
  using Copy = gpu::TileCopy<Tile, kThreads, kIsReadOnce>;

  Copy copy_;
  const gpu::Piece* next_[Copy::kOwnLines];
  int depth_, lines_;
};

// Copies a tile that has a source line for each depth.
template <class TileType, int kThreads, bool kIsReadOnce = false>
class AcrossDepthFeed {
 public:
  using Tile = TileType;

  template <class PieceStart>
  LANEWISE_DEVICE AcrossDepthFeed(const BlockTile& block, int64_t line_stride, PieceStart piece_start)
      : line_stride_(line_stride), depth_(block.depth) {
    LANEWISE_UNROLL
    for (int i = 0; i < Copy::kPanels; ++i)
      first_[i] = piece_start(Copy::piece(i)) + (block.first_k + Copy::line(0)) * line_stride;
  }

  LANEWISE_DEVICE void start(uint32_t base, int k) {
    LANEWISE_UNROLL
    for (int i = 0; i < Copy::kPieces; ++i) {
      const int ahead = k + i / Copy::kPanels * Copy::kLineStep;
      copy_.start(Tile{{base}}, i, first_[i % Copy::kPanels] + ahead * line_stride_,
                  ahead + Copy::line(0) < depth_);
    }
  }

  LANEWISE_DEVICE void finish(uint32_t base) { copy_.finish(Tile{{base}}); }

 private:
  using Copy = gpu::TileCopy<Tile, kThreads, kIsReadOnce>;

  Copy copy_;
  const uint8_t* first_[Copy::kPanels];
  int64_t line_stride_;
  int depth_;
};

}  // namespace lanewise::linear_gpu
