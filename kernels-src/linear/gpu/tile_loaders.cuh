// Loaders copy a GEMM block's inputs and weights into shared memory, one stage of K at a time, in order.
// Whatever lies past K arrives as zeros.
#pragma once

#include "linear/gpu/projection.cuh"

namespace lanewise::linear_gpu {

// The part of the product that a block computes.
struct BlockTile {
  Group group;
  int first_output;
  int first_k, size_k;
  int split;
};

// Where each side of a pair lies in a tile. A warp must hold both sides, but a 16-byte vector cannot mix
// gates with ups that are stored apart from them. In that case a tile has eight gates, then their eight ups,
// and so on.
LANEWISE_DEVICE int index_of(const Projection& projection, int pair, int side) {
  return projection.pairs_apart() ? pair / 8 * 16 + side * 8 + pair % 8 : 2 * pair + side;
}

LANEWISE_DEVICE int pair_of(const Projection& projection, uint32_t index) {
  return projection.pairs_apart() ? index / 16 * 8 + index % 8 : index / 2;
}

LANEWISE_DEVICE int side_of(const Projection& projection, uint32_t index) {
  return (projection.pairs_apart() ? index / 8 : index) % 2;
}

// Copies a tile whose source rows run along K. Each 16-byte vector covers kVectorK of it.
template <class TileType, int kThreads, int kVectorK, bool kIsReadOnce = false>
class KMajorLoader {
 public:
  using Tile = TileType;

  template <class RowStart>
  LANEWISE_DEVICE KMajorLoader(const BlockTile& block, int rows, RowStart row_start)
      : size_k_(block.size_k), rows_(rows) {
    LANEWISE_UNROLL
    for (int i = 0; i < Copy::kOwnRows; ++i) {
      next_[i] = reinterpret_cast<const gpu::Vector16*>(row_start(Copy::row(i * Copy::kPanels))) +
                 block.first_k / kVectorK + Copy::vector(0);
    }
  }

  // The group's inputs.
  LANEWISE_DEVICE KMajorLoader(const Projection& projection, const BlockTile& block)
      : KMajorLoader(block, block.group.count, [&](int row) {
          return projection.x +
                 projection.input_index(projection.groups.row(block.group, row)) * projection.x_stride;
        }) {}

  LANEWISE_DEVICE void start(uint32_t base, int k) {
    const auto copy_where = [&](auto present) {
      LANEWISE_UNROLL
      for (int i = 0; i < Copy::kVectors; ++i) {
        copy_.start(Tile{{base}}, i, next_[i / Copy::kPanels] + i % Copy::kPanels * Copy::kAcross,
                    present(i));
      }
    };
    if (rows_ == Tile::kRows && k + static_cast<int>(Tile::kRowVectors) * kVectorK <= size_k_) {
      copy_where([](int) { return true; });
    } else {
      copy_where([&](int i) { return Copy::row(i) < rows_ && k + Copy::vector(i) * kVectorK < size_k_; });
    }
    // Gives each address its own register. If they shared one, each copy would wait for the last to read it.
    LANEWISE_UNROLL
    for (const gpu::Vector16*& next : next_) next = gpu::opaque(next + Tile::kRowVectors);
  }

  LANEWISE_DEVICE void finish(uint32_t base) { copy_.finish(Tile{{base}}); }

 private:
  using Copy = gpu::TileCopy<Tile, kThreads, kIsReadOnce>;

  Copy copy_;
  const gpu::Vector16* next_[Copy::kOwnRows];
  int size_k_, rows_;
};

// Copies a tile that has a source row for each k.
template <class TileType, int kThreads, bool kIsReadOnce = false>
class NMajorLoader {
 public:
  using Tile = TileType;

  template <class VectorStart>
  LANEWISE_DEVICE NMajorLoader(const BlockTile& block, int64_t row_stride, VectorStart vector_start)
      : row_stride_(row_stride), size_k_(block.size_k) {
    LANEWISE_UNROLL
    for (int i = 0; i < Copy::kPanels; ++i)
      first_[i] = vector_start(Copy::vector(i)) + (block.first_k + Copy::row(0)) * row_stride;
  }

  LANEWISE_DEVICE void start(uint32_t base, int k) {
    LANEWISE_UNROLL
    for (int i = 0; i < Copy::kVectors; ++i) {
      const int ahead = k + i / Copy::kPanels * Copy::kRowStep;
      copy_.start(Tile{{base}}, i, first_[i % Copy::kPanels] + ahead * row_stride_,
                  ahead + Copy::row(0) < size_k_);
    }
  }

  LANEWISE_DEVICE void finish(uint32_t base) { copy_.finish(Tile{{base}}); }

 private:
  using Copy = gpu::TileCopy<Tile, kThreads, kIsReadOnce>;

  Copy copy_;
  const uint8_t* first_[Copy::kPanels];
  int64_t row_stride_;
  int size_k_;
};

}  // namespace lanewise::linear_gpu
