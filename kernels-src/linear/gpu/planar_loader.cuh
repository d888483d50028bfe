// Fills a GEMM stage with planar weights: start() loads units into registers, and finish() decodes them into
// a dense tile. The format is chosen at run time there, outside the multiplies, so one kernel serves them
// all.
#pragma once

#include "formats/planar.cuh"
#include "linear/gpu/tile_loaders.cuh"

namespace lanewise::linear_gpu {

template <class T, class Stage, int kThreads>
class PlanarLoader {
  using Tile = typename Stage::Tile;
  static constexpr bool kIsKMajor = Stage::kIsKMajor;
  // RDNA3 stores an N-major tile transposed. Its lanes then take neighbouring rows, to write neighbouring
  // bytes.
  static constexpr bool kTransposes = !kIsKMajor && gpu::kVendor == gpu::Vendor::kRdna3;
  // The tile, in stored rows by units.
  static constexpr int kRows = kIsKMajor ? Stage::kOutputs : Stage::kTileK;
  static constexpr int kAcross = (kIsKMajor ? Stage::kTileK : Stage::kOutputs) / planar::kUnitWeights;
  static constexpr int kRowStep = kThreads / kAcross, kUnits = kRows / kRowStep;

 public:
  LANEWISE_DEVICE PlanarLoader(const Projection& projection, const BlockTile& block)
      : weights_(projection.weights), block_(block) {
    LANEWISE_UNROLL
    for (int i = 0; i < kUnits; ++i) {
      const uint32_t stored = kIsKMajor ? Stage::stored(projection, block, row(i)) : 0,
                     expert = block.group.expert;
      rows_[i] = {gpu::opaque(weights_.data + expert * weights_.expert_stride + stored * weights_.row_stride),
                  gpu::opaque(weights_.scales + expert * weights_.scale_expert_stride +
                              stored * weights_.scale_row_stride)};
    }
  }

  // Past the block's K, the inputs are zeros. So any real weight will do there, and the last is read again.
  LANEWISE_DEVICE void start(uint32_t, int k) {
    is_pending_ = k < block_.size_k;
    if (!is_pending_) return;
    const uint32_t first = kIsKMajor ? block_.first_k + k : block_.first_output;
    index_ = lesser<int>(first / planar::kUnitWeights + column(), weights_.planar.units - 1);
    gpu::PlanarRow rows[kUnits];
    LANEWISE_UNROLL
    for (int i = 0; i < kUnits; ++i) {
      const uint32_t down = kIsKMajor ? 0 : lesser(block_.first_k + k + row(i), weights_.n - 1);
      const gpu::PlanarRow& base = rows_[kIsKMajor ? i : 0];
      rows[i] = {base.codes + down * weights_.row_stride, base.scales + down * weights_.scale_row_stride};
    }
    gpu::load_units(units_, weights_.planar, rows, index_);
  }

  LANEWISE_DEVICE void finish(uint32_t base) const {
    if (!is_pending_) return;
    LANEWISE_UNROLL
    for (int i = 0; i < kUnits; ++i) {
      const gpu::UnitWeights weights(weights_.planar, units_[i], index_);
      LANEWISE_UNROLL
      for (int v = 0; v < 4; ++v) store(Tile{{base}}, i, v, weights.template rounded<T>(v));
    }
  }

 private:
  LANEWISE_DEVICE static int row(int i) {
    return (kTransposes ? threadIdx.x % kRowStep : threadIdx.x / kAcross) + i * kRowStep;
  }
  LANEWISE_DEVICE static int column() { return kTransposes ? threadIdx.x / kRowStep : threadIdx.x % kAcross; }

  // Vector v of the thread's unit i.
  LANEWISE_DEVICE static void store(Tile tile, int i, int v, const gpu::Vector16& vector) {
    if constexpr (kTransposes) {
      static_assert(kUnits == 1);
      const uint32_t own = gpu::opaque(tile.place(32 * column(), row(0) / 8, 4 * column()) + row(0) % 8 * 2);
      LANEWISE_UNROLL
      for (int j = 0; j < gpu::kVectorElements; ++j) {
        *gpu::shared_at<uint16_t>(tile.offset(own, tile.place(8 * v + j, 0, v))) =
            static_cast<uint16_t>(vector.word[j / 2] >> j % 2 * 16);
      }
    } else {
      *gpu::shared_at<gpu::Vector16>(
          tile.offset(tile.place(row(0), 4 * column()), tile.place(i * kRowStep, v))) = vector;
    }
  }

  const Weights& weights_;
  const BlockTile& block_;
  gpu::PlanarRow rows_[kUnits];
  planar::Unit units_[kUnits] = {};
  int index_ = 0;
  bool is_pending_;
};

}  // namespace lanewise::linear_gpu
