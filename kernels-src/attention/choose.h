// Which attention kernel runs, and how it is cut up.
//
// A row is one query of one head. The heads that share a KV head are interleaved into the same tile, so they
// share its keys and values.
#pragma once

#include "arch/vendor.h"
#include "arch/waves.h"
#include "attention/params.h"

namespace lanewise::attention {

// The output leaves through shared memory, 16 rows by this many channels at a time from each warp.
inline constexpr int kSlabChannels = 64;
inline constexpr int kSlabStride = kSlabChannels + 4;  // Padded against bank conflicts.
inline constexpr int kSlabBytes = 16 * kSlabStride * 4;

struct TileShape {
  int channels;
  int row_warps, warp_tiles;  // Each of row_warps warps has warp_tiles tiles of 16 rows.
  int key_warps;              // Warps that share the same rows, and divide the keys.
  int keys;
  bool queries_in_registers;  // They then borrow the keys' and values' shared memory on the way in.
  int blocks_per_processor;

  constexpr int rows() const { return 16 * row_warps * warp_tiles; }
  constexpr int threads() const { return gpu::kLanes * row_warps * key_warps; }
  constexpr int shared_bytes() const {
    const int queries = 2 * channels * rows(), keys_and_values = 4 * channels * keys;
    return greater(queries_in_registers ? greater(queries, keys_and_values) : queries + keys_and_values,
                   row_warps * key_warps * kSlabBytes);
  }
};

// Registers set these. A warp's sums take channels / 2 of them for each tile, and on RDNA3 so do its queries.
constexpr TileShape tile_shape(gpu::Vendor vendor, int channels, bool few_rows) {
  if (vendor == gpu::Vendor::kNvidia) {
    if (few_rows) return {channels, 1, 1, 4, 64, false, channels == 256 ? 2 : 4};
    if (channels == 256) return {channels, 4, 1, 1, 32, false, 2};
    return {channels, 4, 2, 1, 64, channels == 64, 2};
  }
  if (channels == 256) return {channels, 4, 1, 1, 32, false, 2};
  return few_rows ? TileShape{channels, 1, 1, 4, 64, true, 4} : TileShape{channels, 8, 1, 1, 64, true, 2};
}

// RDNA3 has no room for 64 keys of the largest heads, which four warps would need to divide them.
constexpr bool has_few_rows_kernel(gpu::Vendor vendor, int channels) {
  return vendor == gpu::Vendor::kNvidia || channels < 256;
}

struct Plan {
  bool few_rows;
  TileShape shape;
  int row_tiles;  // For each KV head: of one sequence, or a bound for all of them when packed.
  int splits;     // Of the keys. Above 1, a second kernel merges them.
  int64_t blocks;
};

inline Plan choose(const AttentionParams& params, gpu::Vendor vendor, const gpu::Device& device) {
  const bool packed = params.query_offsets.data != nullptr;
  const int64_t group = params.query_heads / params.kv_heads;
  const int64_t longest = packed ? clamped(params.max_queries, 1, params.queries) : params.queries;

  Plan plan{};

  const int channels = params.head_size <= 64 ? 64 : params.head_size <= 128 ? 128 : 256;
  plan.few_rows = longest * group <= 32 && has_few_rows_kernel(vendor, channels);
  plan.shape = tile_shape(vendor, channels, plan.few_rows);

  // Packed rows outside every sequence count as two more sequences, and each sequence may end in a part tile.
  const int64_t full_tiles = ceil_div(params.queries * group, plan.shape.rows());
  plan.row_tiles = static_cast<int>(packed ? full_tiles + params.batch + 2 : full_tiles);
  const int64_t sequence_tiles = params.batch * ceil_div(longest * group, plan.shape.rows());
  const int64_t busy_tiles =
      packed ? clamped<int64_t>(sequence_tiles, full_tiles, plan.row_tiles) : sequence_tiles;

  int64_t keys = packed ? clamped(params.max_keys, 0, params.keys) : params.keys;
  if (params.window_left >= 0) keys = lesser(keys, params.window_left + longest);
  plan.splits =
      gpu::choose_splits(busy_tiles * params.kv_heads, device.processors * plan.shape.blocks_per_processor,
                         ceil_div(keys, plan.shape.keys), /*max_splits=*/128, /*overhead=*/2, /*merge=*/3);
  plan.blocks = int64_t{packed ? 1 : params.batch} * plan.row_tiles * plan.splits * params.kv_heads;
  return plan;
}

}  // namespace lanewise::attention
