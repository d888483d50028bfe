// Queries that multiply e4m3 keys: in f16, and with their channels in the order of those keys' fragments.
#pragma once

#include "attention/common/gpu/kv_access.cuh"
#include "attention/common/gpu/staging.cuh"

namespace lanewise::attention {

// Stores a row's 16 channels from 16 * group on. pair_at(i) gives the i-th two.
template <class Tile, class PairAt>
LANEWISE_DEVICE void store_in_key_order(Tile tile, int row, int group, PairAt pair_at) {
  using namespace gpu;
  Vector16 vectors[2];
  LANEWISE_UNROLL
  for (int i = 0; i < 8; ++i)
    vectors[e4m3::place_of_pair(i) / 4].word[e4m3::place_of_pair(i) % 4] = pair_at(i);
  LANEWISE_UNROLL
  for (int i = 0; i < 2; ++i) *shared_at<Vector16>(tile.base + tile.place(row, 2 * group + i)) = vectors[i];
}

// Fills the tile from queries that are e4m3 themselves.
template <int kThreads, class Tile>
LANEWISE_DEVICE void decode_queries(Tile tile, const AttentionParams& params, const RowWork& work) {
  using namespace gpu;
  constexpr int kGroups = Tile::kColumns / 16, kRowStep = kThreads / kGroups;
  constexpr int kPasses = ceil_div(Tile::kRows, kRowStep);
  const int group = thread_id() % kGroups, first_row = thread_id() / kGroups;
  uint64_t codes[kPasses][2];
  LANEWISE_UNROLL
  for (int pass = 0; pass < kPasses; ++pass) {
    const int index = first_row + pass * kRowStep;
    const Row row = work.row_at(work.own(index));
    const uint8_t* from = address_of<uint8_t>(params.q, work.batch, row.token, row.head) + 16 * group;
    LANEWISE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const bool is_present = index < work.owned && 16 * group + 8 * half < params.head_size;
      codes[pass][half] = is_present ? load_global<uint64_t>(from + 8 * half) : 0;
    }
  }
  LANEWISE_UNROLL
  for (int pass = 0; pass < kPasses; ++pass) {
    const int index = first_row + pass * kRowStep;
    if (Tile::kRows % kRowStep != 0 && index >= Tile::kRows) break;
    store_in_key_order(tile, index, group, [&](int i) {
      const uint2 pairs = e4m3::decode(static_cast<uint32_t>(codes[pass][i / 4] >> i / 2 % 2 * 32));
      return i % 2 ? pairs.y : pairs.x;
    });
  }
}

// What the dot products of a warp's 16 rows must be multiplied by.
class DotFactors {
 public:
  // Rewrites the rows from `first_row` on, unless decode_queries wrote them. The tile must be filled, and a
  // barrier must follow. kSharers warps have these rows, and this one is number `sharer`.
  //
  // A bf16 row is scaled by the power of two that puts its largest element just below f16's. Every element
  // down to 2^-31 of that one stays exact.
  template <int kSharers, class Tile>
  LANEWISE_DEVICE void convert_queries(Tile tile, const AttentionParams& params, const RowWork& work,
                                       int first_row, int sharer) {
    using namespace gpu;
    const float descale = params.k_descale.at(work.batch, work.kv_head) / e4m3::kDecodedShare;
    LANEWISE_UNROLL
    for (float& factor : factors_) factor = 1.0f / e4m3::kDecodedShare;
    if (!params.has_e4m3_queries) {
      const bool is_bf16 = params.dtype == DType::kBF16;
      float scales[kSlots];
      LANEWISE_UNROLL
      for (int slot = 0; slot < kSlots; ++slot) {
        const int shift = is_bf16 ? 14 - largest_exponent(tile, first_row + Accumulator::row(slot)) : 0;
        scales[slot] = bit_cast<float>((127 + shift) << 23);
        factors_[slot] = bit_cast<float>((127 - shift) << 23);
      }
      sync_warps<kSharers>();
      LANEWISE_NO_UNROLL
      for (int group = sharer * kRowLanes + own_part(); group < Tile::kColumns / 16;
           group += kSharers * kRowLanes) {
        LANEWISE_UNROLL
        for (int slot = 0; slot < kSlots; ++slot) {
          const int row = first_row + Accumulator::row(slot);
          const Vector16 vectors[2] = {vector_at(tile, row, 2 * group), vector_at(tile, row, 2 * group + 1)};
          store_in_key_order(tile, row, group, [&](int i) {
            const uint32_t pair = vectors[i / 4].word[i % 4];
            const float2 values = unpack<BF16>(pair);
            return is_bf16 ? pack<F16>(values.x * scales[slot], values.y * scales[slot]) : pair;
          });
        }
      }
    }
    LANEWISE_UNROLL
    for (float& factor : factors_) factor *= descale;
  }

  template <int kTiles>
  LANEWISE_DEVICE void apply(gpu::Accumulator (&dots)[kTiles]) const {
    for_each_value(dots, [&](float dot, int, int i) { return dot * factors_[gpu::Accumulator::slot_of(i)]; });
  }

 private:
  // The lanes that hold a row of an accumulator also divide that row of the tile.
  static constexpr int kSlots = gpu::Accumulator::kRowSlots, kRowLanes = gpu::kLanes * kSlots / 16;

  LANEWISE_DEVICE static int own_part() { return gpu::Accumulator::column(0) / kSlots; }

  template <class Tile>
  LANEWISE_DEVICE static gpu::Vector16 vector_at(Tile tile, int row, int vector) {
    return *gpu::shared_at<gpu::Vector16>(tile.base + tile.place(row, vector));
  }

  // Of a row of bf16. It is at least -111, so that the row's scale is finite.
  template <class Tile>
  LANEWISE_DEVICE static int largest_exponent(Tile tile, int row) {
    using namespace gpu;
    float largest = 0x1p-111f;
    _Pragma("unroll 4") for (int i = 0; i < Tile::kRowVectors / kRowLanes; ++i) {
      const F32x8 channels = widened<BF16>(vector_at(tile, row, i * kRowLanes + own_part()));
      LANEWISE_UNROLL
      for (const float value : channels.values) largest = fmaxf(largest, fabsf(value));
    }
    return (bit_cast<int>(Accumulator::across_row(largest, Max{})) >> 23) - 127;
  }

  float factors_[kSlots];
};

// Starts to fill the query tile, for keys of this format. A wait_for_copies and a barrier must follow.
template <class Kv, int kThreads, class Tile>
LANEWISE_DEVICE void start_queries(Tile tile, const AttentionParams& params, const RowWork& work) {
  if constexpr (kIsE4M3<Kv>) {
    if (params.has_e4m3_queries) return decode_queries<kThreads>(tile, params, work);
  }
  copy_owned_rows<kThreads>(tile, params.q, params.head_size, work);
}

}  // namespace lanewise::attention
