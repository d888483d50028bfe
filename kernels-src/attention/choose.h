// Which attention kernel runs, and how it is cut up.
//
// A row is one query of one head. The heads that share a KV head are interleaved into the same tile, so they
// share its keys and values.
#pragma once

#include <cfloat>
#include <type_traits>

#include "arch/vendor.h"
#include "arch/waves.h"
#include "attention/params.h"

namespace lanewise::attention {

// Results leave through shared memory, 16 lines by this many channels at a time from each warp.
inline constexpr int kSlabChannels = 64;
inline constexpr int kSlabStride = kSlabChannels + 4;  // Padded against bank conflicts.
inline constexpr int kSlabBytes = 16 * kSlabStride * 4;

constexpr int channels_for(int head_size) { return head_size <= 64 ? 64 : head_size <= 128 ? 128 : 256; }

// Calls body with the channels as a compile-time constant.
template <class Body>
auto with_channels(int head_size, Body body) {
  if (head_size <= 64) return body(std::integral_constant<int, 64>{});
  if (head_size <= 128) return body(std::integral_constant<int, 128>{});
  return body(std::integral_constant<int, 256>{});
}

constexpr bool is_packed(const AttentionParams& params) { return params.query_offsets.data != nullptr; }

// Whether scores take more than one positive factor.
constexpr bool needs_scale_pass(const AttentionParams& params) {
  return params.softcap > 0.0f || !(params.scale >= FLT_MIN) || (params.mask.data && !params.mask.is_bool);
}

// The tiles for each KV head: of one sequence, or a bound for all of them when packed. Packed tokens outside
// every sequence count as two more sequences, and each sequence may end in a part tile.
constexpr int count_tiles(const AttentionParams& params, int64_t lines, int tile_lines) {
  return static_cast<int>(ceil_div(lines, tile_lines) + (is_packed(params) ? params.batch + 2 : 0));
}

// ---- Forward

enum class Kernel {
  kFewRows,    // Warps divide the keys.
  kManyRows,   // Warps divide the rows.
  kPlainRows,  // Twice the rows to a warp, which leaves no registers for masks, documents, pages or a
               // softcap.
  kHopper,
};

// RDNA3 has no room for 64 keys of the largest heads, which four warps would need to divide them.
constexpr bool exists(Kernel kernel, gpu::Vendor vendor, int channels) {
  if (kernel == Kernel::kManyRows) return true;
  if (kernel == Kernel::kFewRows) return vendor == gpu::Vendor::kNvidia || channels < 256;
  return vendor == gpu::Vendor::kNvidia && channels < 256;
}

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
constexpr TileShape tile_shape(gpu::Vendor vendor, Kernel kernel, int channels) {
  const bool is_nvidia = vendor == gpu::Vendor::kNvidia;
  if (kernel == Kernel::kHopper) return {channels, channels == 64 ? 12 : 8, 1, 1, 128, true, 1};
  if (kernel == Kernel::kPlainRows) return {channels, 4, 2, 1, 64, channels == 64, 2};
  if (kernel == Kernel::kFewRows)
    return {channels, 1, 1, 4, 64, !is_nvidia, channels == 256 ? 2 : is_nvidia && channels == 128 ? 3 : 4};
  if (channels == 256) return {channels, 4, 1, 1, 32, false, 2};
  return {channels, is_nvidia ? 4 : 8, 1, 1, 64, true, is_nvidia && channels == 64 ? 3 : 2};
}

struct Plan {
  Kernel kernel;
  TileShape shape;
  int tiles;
  int splits;  // Of the keys. Above 1, a second kernel merges them.
  int64_t blocks;
};

inline constexpr int kMaxSplits = 128;

inline Kernel choose_kernel(const AttentionParams& params, int64_t rows, gpu::Vendor vendor,
                            const gpu::Device& device) {
  const auto has = [&](Kernel kernel) { return exists(kernel, vendor, channels_for(params.head_size)); };
  if (rows <= 32 && has(Kernel::kFewRows)) return Kernel::kFewRows;
  if (device.has_wgmma && has(Kernel::kHopper)) return Kernel::kHopper;
  const bool is_plain =
      !params.mask.data && !params.doc_ids.data && !params.cache.page_table.data && !needs_scale_pass(params);
  return is_plain && has(Kernel::kPlainRows) ? Kernel::kPlainRows : Kernel::kManyRows;
}

inline Plan choose(const AttentionParams& params, gpu::Vendor vendor, const gpu::Device& device) {
  const bool packed = is_packed(params);
  const int64_t group = params.query_heads / params.kv_heads;
  const int64_t longest = packed ? clamped(params.max_queries, 1, params.queries) : params.queries;

  Plan plan{};
  plan.kernel = choose_kernel(params, longest * group, vendor, device);
  plan.shape = tile_shape(vendor, plan.kernel, channels_for(params.head_size));
  plan.tiles = count_tiles(params, params.queries * group, plan.shape.rows());

  int64_t busy_tiles = params.batch * ceil_div(longest * group, plan.shape.rows());
  if (packed)
    busy_tiles =
        clamped<int64_t>(busy_tiles, ceil_div(params.queries * group, plan.shape.rows()), plan.tiles);
  int64_t keys = packed ? clamped(params.max_keys, 0, params.keys) : params.keys;
  if (params.window_left >= 0) keys = lesser(keys, params.window_left + longest);
  plan.splits = params.splits > 0
                    ? lesser(params.splits, kMaxSplits)
                    : gpu::choose_splits(
                          busy_tiles * params.kv_heads, device.processors * plan.shape.blocks_per_processor,
                          ceil_div(keys, plan.shape.keys), kMaxSplits, /*overhead=*/2, /*merge=*/3);
  plan.blocks = int64_t{params.tensor_batch()} * plan.tiles * plan.splits * params.kv_heads;
  return plan;
}

// ---- Backward

// What one launch computes. Each owns its lines outright, so nothing is added atomically.
enum class Gradients { kQueries, kKeysAndValues, kKeys, kValues };

struct BackwardShape {
  int warps;     // Each owns 16 lines.
  int streamed;  // The other side's lines in one step.
  int stages;
  bool keys_with_values;  // Both sets of sums fit the registers.
  int shared_bytes;       // A bound, which the kernel asserts.
};

constexpr BackwardShape backward_shape(gpu::Vendor vendor, int channels, bool wgmma) {
  if (vendor == gpu::Vendor::kNvidia) return {4, wgmma ? 64 : 4096 / channels, 2, channels < 256, 97 * 1024};
  return {channels == 256 ? 4 : 8, 4096 / channels, 1, channels == 64, 57 * 1024};
}

inline bool backward_uses_wgmma(const AttentionParams& params, const gpu::Device& device) {
  return device.has_wgmma && channels_for(params.head_size) < 256;
}

}  // namespace lanewise::attention
