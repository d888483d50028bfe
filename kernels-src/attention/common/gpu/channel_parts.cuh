// Attention over heads of up to 512 channels, dense or sparse.
//
// Accumulators for 16 rows of 512 channels exceed a warp's registers, so warps divide the channels too. Each
// multiplies its own part of the channels. They then trade those partial scores through shared memory, and
// all run the same softmax.
#pragma once

#include "attention/common/gpu/epilogue.cuh"

namespace lanewise::attention {

inline constexpr int kSliceChannels = 128, kSliceTiles = kSliceChannels / 16;

// One warp's place in a block, and its share of each step.
template <int kPartCount, int kKeyCount, int kWarps>
struct ChannelParts {
  static constexpr int kParts = kPartCount, kRowWarps = kWarps / kParts, kRows = 16 * kRowWarps;
  static constexpr int kPartChannels = kWideChannels / kParts, kSlices = kPartChannels / kSliceChannels;
  static constexpr int kKeys = kKeyCount, kKeyTiles = kKeys / 16;

  using QueryTile = gpu::KMajorTile<kRows, kWideChannels>;
  using ValueTile = gpu::MnMajorTile<kKeys, kWideChannels>;
  using Queries = gpu::FragmentA[kSliceTiles];
  using Scores = gpu::Accumulator[kKeyTiles];
  using Probs = gpu::FragmentA[kKeyTiles];
  using Output = gpu::Accumulator[kSlices][kSliceTiles];

  int warp;

  LANEWISE_DEVICE int part() const { return warp / kRowWarps; }
  LANEWISE_DEVICE int first_row() const { return warp % kRowWarps * 16; }

  // A tile is stored panel by panel, so a range of its channels is itself a tile.
  template <class Whole>
  LANEWISE_DEVICE gpu::KMajorTile<Whole::kRows, kPartChannels> part_of(Whole whole) const {
    return {{whole.base + part() * (2 * Whole::kRows * kPartChannels)}};
  }
  template <class Kv = gpu::F16, class Whole>
  LANEWISE_DEVICE auto slice_of(Whole values, int slice) const {
    using Slice = typename KvTraits<Kv>::template ValueTile<kKeys, kSliceChannels>;
    return Slice{{values.base + (part() * kSlices + slice) * Slice::kBytes}};
  }

  LANEWISE_DEVICE void load(Queries& queries, QueryTile from) const {
    LANEWISE_UNROLL
    for (int c = 0; c < kSliceTiles; ++c)
      queries[c] = part_of(from).template load<gpu::FragmentA>(first_row(), 16 * c);
  }

  // Adds the products over this warp's channels to `scores`.
  template <class Kv, class KeyTile>
  LANEWISE_DEVICE void multiply_keys(const Queries& queries, KeyTile keys, Scores& scores) const {
    using namespace gpu;
    static_assert(kSlices == 1);
    using T = typename KvTraits<Kv>::Operand;
    using Part = typename KvTraits<Kv>::template KeyTile<kKeys, kPartChannels>;
    const Part own{{keys.base + part() * Part::kBytes}};
    LANEWISE_UNROLL
    for (int c = 0; c < kSliceTiles; ++c) {
      LANEWISE_UNROLL
      for (int j = 0; j < kKeyTiles; ++j)
        multiply_add<T>(scores[j], queries[c], own.template load<FragmentB>(16 * j, 16 * c));
      limit_lookahead();
    }
  }

  // Adds the other parts' scores to this warp's. Pairing parts by XOR gives every warp the same rounding.
  template <uint32_t kWarpBytes, class Sync>
  LANEWISE_DEVICE void trade(Scores& scores, uint32_t base, Sync sync) const {
    using Quad = gpu::AlignedArray<float, 4>;
    static_assert(gpu::kLanes * sizeof(Scores) <= kWarpBytes);
    const auto quad_of = [&](int other, int i) -> Quad& {
      return gpu::shared_at<Quad>(base +
                                  (warp ^ other * kRowWarps) * kWarpBytes)[i * gpu::kLanes + gpu::lane_id()];
    };
    LANEWISE_UNROLL
    for (int i = 0; i < 2 * kKeyTiles; ++i) {
      Quad own;
      LANEWISE_UNROLL
      for (int j = 0; j < 4; ++j) own.values[j] = scores[i / 2].values[i % 2 * 4 + j];
      quad_of(0, i) = own;
    }
    sync();
    LANEWISE_UNROLL
    for (int i = 0; i < 2 * kKeyTiles; ++i) {
      Quad others[kParts];
      LANEWISE_UNROLL
      for (int other = 1; other < kParts; ++other) others[other] = quad_of(other, i);
      LANEWISE_UNROLL
      for (int j = 0; j < 4; ++j) {
        float sum = scores[i / 2].values[i % 2 * 4 + j] + others[1].values[j];
        if constexpr (kParts == 4) sum += others[2].values[j] + others[3].values[j];
        scores[i / 2].values[i % 2 * 4 + j] = sum;
      }
    }
  }

  template <class Kv, class Values>
  LANEWISE_DEVICE void multiply_values(const Probs& probs, Values values, Output& output) const {
    using namespace gpu;
    using T = typename KvTraits<Kv>::Operand;
    static_assert(kSlices == 1);
    LANEWISE_UNROLL
    for (int j = 0; j < kKeyTiles; ++j) {
      LANEWISE_UNROLL
      for (int c = 0; c < kSliceTiles; ++c) {
        multiply_add<T>(output[0][c], probs[j],
                        slice_of<Kv>(values, 0).template load<FragmentB>(16 * c, 16 * j));
        limit_lookahead();
      }
    }
  }

  template <class Kv>
  LANEWISE_DEVICE void write(const Problem& problem, const RowWork& work, Partials partials,
                             uint32_t staging_base, const OnlineSoftmax& softmax,
                             const Output& output) const {
    LANEWISE_UNROLL
    for (int slice = 0; slice < kSlices; ++slice) {
      write_rows<Kv, 1>(problem, work, partials, staging_base + warp * kStagingBytes, first_row(), softmax,
                        output[slice], (part() * kSlices + slice) * kSliceChannels);
    }
  }
};

}  // namespace lanewise::attention
