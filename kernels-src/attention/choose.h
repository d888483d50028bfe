// Which dense attention kernel runs on a GPU, with what tiles and how many splits.
//
// A row is one query of one head. The heads of a GQA group, which share a KV head, are interleaved in the
// same tile, so they share each read of K and V.
#pragma once

#include <cfloat>
#include <type_traits>

#include "arch/vendor.h"
#include "arch/waves.h"
#include "attention/params.h"

namespace lanewise::attention {

// Epilogue staging: each warp's results pass through shared memory, 16 rows by this many channels at a time.
inline constexpr int kStagingChannels = 64;
inline constexpr int kStagingStride = kStagingChannels + 4;  // Padded against bank conflicts.
inline constexpr int kStagingBytes = 16 * kStagingStride * 4;

// Only the forward pass has heads this wide, and they have a kernel of their own.
inline constexpr int kWideChannels = kMaxForwardHeadSize;

constexpr int channels_for(int head_size) {
  return head_size <= 64 ? 64 : head_size <= 128 ? 128 : head_size <= 256 ? 256 : kWideChannels;
}

// Calls body with the channels as a compile-time constant. The head must not be wide.
template <class Body>
auto with_channels(int head_size, Body body) {
  if (head_size <= 64) return body(std::integral_constant<int, 64>{});
  if (head_size <= 128) return body(std::integral_constant<int, 128>{});
  return body(std::integral_constant<int, 256>{});
}

constexpr bool is_packed(const AttentionParams& params) { return params.query_offsets.data != nullptr; }

// Whether scaling needs its own pass over the scores. A lone positive scale is folded into the exponential.
constexpr bool needs_scale_pass(const AttentionParams& params) {
  return params.softcap > 0.0f || !(params.scale >= FLT_MIN) || (params.mask.data && !params.mask.is_bool) ||
         params.alibi.slopes;
}

// Only the general portable kernels have these.
constexpr bool has_dropout_or_alibi(const AttentionParams& params) {
  return params.dropout.seed || params.alibi.slopes;
}

// Whether only positions, or documents, hide a key, and the scores are only scaled.
constexpr bool is_plain(const AttentionParams& params) {
  return !params.mask.data && !params.cache.page_table.data && !needs_scale_pass(params) &&
         !has_dropout_or_alibi(params);
}

// Whether every row of e4m3 keys and values is whole, aligned 16-byte vectors.
LANEWISE_INLINE bool has_vector_rows(const AttentionParams& params) {
  const auto bits_of = [](const HeadRows& rows) {
    return reinterpret_cast<int64_t>(rows.data) | rows.batch_stride | rows.token_stride | rows.head_stride;
  };
  return ((bits_of(params.k) | bits_of(params.v) | params.head_size) & 15) == 0;
}

// Whether q and k are e4m3, and their scores must stay below 2^23 in base 2. Rounding a row's maximum then
// moves its exponents by at most a quarter, which no probability overflows for.
constexpr bool has_bounded_scores(const AttentionParams& params) {
  return params.has_e4m3_queries && 448.0f * 448.0f * params.head_size * params.scale * kLog2E < 0x1p23f;
}

// The number of tiles for each KV head: of one sequence, or an upper bound for all of them when packed.
// Packed tokens before the first sequence and after the last count as two more sequences, and each sequence
// may end in a partial tile.
constexpr int count_tiles(const AttentionParams& params, int64_t count, int tile_size) {
  return static_cast<int>(ceil_div(count, tile_size) + (is_packed(params) ? params.batch + 2 : 0));
}

// ---- f32, in both passes

// A block takes this many rows, keys and channels at a time, and sums two such panels of channels at once.
inline constexpr int kF32Panel = 64, kF32Channels = 2 * kF32Panel;
inline constexpr int kF32Threads = kF32Panel / 16 * gpu::kLanes, kF32BlocksPerSm = 2;

// ---- Forward

enum class Kernel {
  kFewRows,    // Decode. Warps divide the keys.
  kManyRows,   // Prefill. Warps divide the rows.
  kPlainRows,  // Twice the rows to a warp, which leaves no registers for masks, scattered documents, pages
               // or a softcap.
  kHopper,
  kWideHeads,  // Prefill and decode. Warps divide the channels.
  kF32,        // Every call in f32.
};

// RDNA3 has no room for 64 keys of the largest heads, which four warps would need to divide them.
constexpr bool exists(Kernel kernel, gpu::Vendor vendor, int channels) {
  if (kernel == Kernel::kF32) return true;
  if (kernel == Kernel::kWideHeads || channels == kWideChannels)
    return kernel == Kernel::kWideHeads && channels == kWideChannels;
  if (kernel == Kernel::kManyRows) return true;
  if (kernel == Kernel::kFewRows) return vendor == gpu::Vendor::kNvidia || channels < 256;
  return vendor == gpu::Vendor::kNvidia && channels < 256;
}

struct TileShape {
  int channels;
  int row_warps, warp_tiles;  // Each of row_warps warps has warp_tiles tiles of 16 rows.
  int key_warps;              // Warps that share the same rows, and divide the keys.
  int keys;
  bool queries_in_registers;  // They are then staged through the keys' and values' shared memory.
  int blocks_per_sm;
  int channel_warps = 1;  // Warps that share the same rows and keys, and divide the channels.

  constexpr int rows() const { return 16 * row_warps * warp_tiles; }
  constexpr int warps() const { return row_warps * key_warps * channel_warps; }
  constexpr int threads() const { return gpu::kLanes * warps(); }
  constexpr int shared_bytes() const {
    const int queries = 2 * channels * rows(), keys_and_values = 4 * channels * keys;
    const int tiles = queries_in_registers ? greater(queries, keys_and_values) : queries + keys_and_values;
    const int traded_scores = channel_warps > 1 ? 4 * channel_warps * rows() * keys : 0;
    return greater(tiles + traded_scores, warps() * kStagingBytes);
  }
};

// The register budget sets these shapes. A warp's accumulators take channels / 2 registers for each tile of
// 16 rows, and on RDNA3 its query fragments take as many again.
constexpr TileShape tile_shape(gpu::Vendor vendor, Kernel kernel, int channels) {
  const bool is_nvidia = vendor == gpu::Vendor::kNvidia;
  if (kernel == Kernel::kF32) return {kF32Channels, kF32Panel / 16, 1, 1, kF32Panel, true, kF32BlocksPerSm};
  if (kernel == Kernel::kHopper) return {channels, channels == 64 ? 12 : 8, 1, 1, 128, true, 1};
  if (kernel == Kernel::kWideHeads)
    return {channels, 2, 1, 1, is_nvidia ? 32 : 16, true, is_nvidia ? 1 : 2, 4};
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
  int splits;  // Split-KV. Above 1, a second kernel merges the splits.
  int64_t blocks;
};

inline constexpr int kMaxSplits = 128;

inline Kernel choose_kernel(const AttentionParams& params, int64_t rows, gpu::Vendor vendor,
                            const gpu::Device& device) {
  const auto has = [&](Kernel kernel) { return exists(kernel, vendor, channels_for(params.head_size)); };
  if (params.dtype == DType::kF32) return Kernel::kF32;
  if (has(Kernel::kWideHeads)) return Kernel::kWideHeads;
  if (rows <= 32 && has(Kernel::kFewRows) && !params.dropout.seed) return Kernel::kFewRows;
  if (has_dropout_or_alibi(params)) return Kernel::kManyRows;
  const bool is_e4m3 = params.kv_format == KvFormat::kE4m3;
  // The plain kernel has no registers for each row's factor, or for narrow copies.
  if (is_e4m3 && !(has_bounded_scores(params) && has_vector_rows(params))) return Kernel::kManyRows;
  if (device.has_wgmma && has(Kernel::kHopper) && !is_e4m3) return Kernel::kHopper;
  return is_plain(params) && has(Kernel::kPlainRows) ? Kernel::kPlainRows : Kernel::kManyRows;
}

constexpr int64_t most_queries(const AttentionParams& params) {
  return is_packed(params) ? clamped(params.max_queries, 1, params.queries) : params.queries;
}

inline Plan plan_for(Kernel kernel, const AttentionParams& params, gpu::Vendor vendor,
                     const gpu::Device& device) {
  const bool packed = is_packed(params);
  const int64_t gqa_group = params.query_heads / params.kv_heads;
  const int64_t longest = most_queries(params);

  Plan plan{};
  plan.kernel = kernel;
  plan.shape = tile_shape(vendor, plan.kernel, channels_for(params.head_size));
  plan.tiles = count_tiles(params, params.queries * gqa_group, plan.shape.rows());

  int64_t busy_tiles = params.batch * ceil_div(longest * gqa_group, plan.shape.rows());
  if (packed)
    busy_tiles =
        clamped<int64_t>(busy_tiles, ceil_div(params.queries * gqa_group, plan.shape.rows()), plan.tiles);
  int64_t keys = packed ? clamped(params.max_keys, 0, params.keys) : params.keys;
  if (params.window_left >= 0) keys = lesser(keys, params.window_left + longest);
  plan.splits =
      params.splits > 0
          ? lesser(params.splits, kMaxSplits)
          : gpu::choose_splits(busy_tiles * params.kv_heads, device.sm_count * plan.shape.blocks_per_sm,
                               ceil_div(keys, plan.shape.keys), kMaxSplits, /*overhead=*/2, /*merge=*/3);
  plan.blocks = int64_t{params.tensor_batch()} * plan.tiles * plan.splits * params.kv_heads;
  return plan;
}

inline Plan choose(const AttentionParams& params, gpu::Vendor vendor, const gpu::Device& device) {
  const int64_t rows = most_queries(params) * (params.query_heads / params.kv_heads);
  return plan_for(choose_kernel(params, rows, vendor, device), params, vendor, device);
}

// ---- Backward

// What one launch computes. Each block owns its rows or keys outright, so nothing is added atomically.
enum class Gradients { kQueries, kKeysAndValues, kKeys, kValues };

struct BackwardShape {
  int warps;     // Each owns 16 rows or keys.
  int streamed;  // How many of the other side, keys or rows, one step covers.
  int stages;
  bool keys_with_values;  // The accumulators of dK and dV both fit in registers.
  int shared_bytes;       // A bound, which the kernel asserts.
};

constexpr BackwardShape backward_shape(gpu::Vendor vendor, int channels, bool wgmma) {
  if (vendor == gpu::Vendor::kNvidia) return {4, wgmma ? 64 : 4096 / channels, 2, channels < 256, 97 * 1024};
  return {channels == 256 ? 4 : 8, 4096 / channels, 1, channels == 64, 57 * 1024};
}

inline bool backward_uses_wgmma(const AttentionParams& params, const gpu::Device& device) {
  return device.has_wgmma && channels_for(params.head_size) < 256 && !has_dropout_or_alibi(params);
}

inline constexpr int kPlainBackwardChannels = 128;
inline constexpr int kPlainBackwardBytes = 98 * 1024;  // A bound on shared memory, which the kernels assert.

// Whether the portable path takes the kernels with two tiles to a warp, for which RDNA3 has no registers.
constexpr bool backward_is_plain(const AttentionParams& params, gpu::Vendor vendor) {
  return vendor == gpu::Vendor::kNvidia && channels_for(params.head_size) == kPlainBackwardChannels &&
         is_plain(params);
}

// How many blocks share each key's rows. Under GQA few blocks own keys, and the one at the start of the
// longest document would outlast all other work. Lengths are known only on the GPU, so this aims at two waves
// of blocks, which also bounds the f32 sums at 512 KiB for each SM.
inline int backward_splits(const AttentionParams& params, gpu::Vendor vendor, const gpu::Device& device) {
  constexpr int kBlocksPerSm = 2, kLeastRows = 512, kMostSplits = 16;
  const int owned = 16 * backward_shape(vendor, channels_for(params.head_size), /*wgmma=*/false).warps;
  const int64_t blocks = int64_t{params.tensor_batch()} * params.kv_heads * ceil_div(params.keys, owned);
  int64_t queries = params.queries;
  if (params.window_left >= 0 && params.window_right >= 0)
    queries = lesser(queries, int64_t{params.window_left} + params.window_right + owned);
  const int64_t to_fill = 2 * kBlocksPerSm * device.sm_count / greater<int64_t>(blocks, 1);
  const int64_t worthwhile =
      params.keys == 0 ? 1 : queries * (params.query_heads / params.kv_heads) / kLeastRows;
  return static_cast<int>(clamped<int64_t>(lesser(to_fill, worthwhile), 1, kMostSplits));
}

}  // namespace lanewise::attention
