// Which linear kernel runs, and how it is cut up.
//
// Rows that share an expert form groups, and a group reads the expert's weights once. Small groups go to the
// streaming kernel, which is bound by memory; larger ones to the tiled kernel.
#pragma once

#include "arch/vendor.h"
#include "arch/waves.h"
#include "linear/params.h"

namespace lanewise::linear_gpu {

// How the weights lie, seen from the product: a row for each output, or a column.
enum class Layout { kDenseRows, kDenseColumns, kMxfp4Rows, kMxfp4Columns };

constexpr bool is_mxfp4(Layout layout) {
  return layout == Layout::kMxfp4Rows || layout == Layout::kMxfp4Columns;
}
constexpr bool has_rows(Layout layout) {
  return layout == Layout::kDenseRows || layout == Layout::kMxfp4Rows;
}

constexpr Layout layout_of(WeightFormat format, bool backward) {
  if (format == WeightFormat::kMxfp4) return backward ? Layout::kMxfp4Columns : Layout::kMxfp4Rows;
  return (format == WeightFormat::kDense) != backward ? Layout::kDenseRows : Layout::kDenseColumns;
}

enum class Kernel { kStream, kNarrowTile, kWideTile, kHopperNarrowTile, kHopperWideTile };

constexpr bool is_hopper(Kernel kernel) {
  return kernel == Kernel::kHopperNarrowTile || kernel == Kernel::kHopperWideTile;
}

// ---- The streaming kernel: each warp has 256 of the depth, and a block has at most 16.

inline constexpr int kStreamInputs = 8, kStreamDepth = 256, kStreamWarps = 16;

// How many warps fill a processor's registers.
constexpr int resident_stream_warps(gpu::Vendor vendor) { return vendor == gpu::Vendor::kNvidia ? 16 : 24; }

// Room for a warp's partial sums. On NVIDIA its inputs pass through the same memory.
constexpr int stream_warp_bytes(gpu::Vendor vendor) { return vendor == gpu::Vendor::kNvidia ? 4096 : 2048; }

struct StreamShape {
  int warps, passes, blocks_per_processor, shared_bytes;
};

constexpr StreamShape stream_shape(gpu::Vendor vendor, int depth) {
  const int slices = ceil_div(depth, kStreamDepth), resident = resident_stream_warps(vendor);
  int passes = ceil_div(slices, kStreamWarps), warps = ceil_div(slices, passes);
  // RDNA3 wants 16 waves on a processor, and has no room for two blocks of 13 to 15.
  while (vendor == gpu::Vendor::kRdna3 && resident / warps * warps < 16) warps = ceil_div(slices, ++passes);
  return {warps, passes, resident / warps, (warps + (passes > 1)) * stream_warp_bytes(vendor)};
}

// ---- The tiled kernel: each warp has 32 outputs for all of the tile's inputs, so a weight is decoded once.

inline constexpr int kWarpOutputs = 32;

struct TileShape {
  int warps, inputs;
  int depth;  // Of one stage.
  int stages;
  int blocks_per_processor;
  int shared_bytes;  // A bound, which the kernel asserts.

  constexpr int outputs() const { return warps * kWarpOutputs; }
  constexpr int threads() const { return warps * gpu::kLanes; }
};

inline constexpr int kKiB = 1024;

constexpr TileShape tile_shape(gpu::Vendor vendor, Kernel kernel, Layout layout) {
  const bool mxfp4_rows = layout == Layout::kMxfp4Rows, wide = kernel == Kernel::kWideTile;
  if (kernel == Kernel::kHopperWideTile) return {8, 128, mxfp4_rows ? 128 : 64, 4, 1, 227 * kKiB};
  if (kernel == Kernel::kHopperNarrowTile) return {8, 64, 128, 4, 1, 227 * kKiB};
  // Below 64 inputs, decoding would take more of RDNA3's time than WMMA does.
  if (vendor == gpu::Vendor::kRdna3) return {8, wide ? 128 : 64, mxfp4_rows ? 64 : 32, 2, 2, 48 * kKiB};
  if (wide) return {4, 128, 64, is_mxfp4(layout) ? 4 : 3, 2, 96 * kKiB};
  return is_mxfp4(layout) ? TileShape{4, 32, mxfp4_rows ? 128 : 64, 4, 3, 64 * kKiB}
                          : TileShape{4, 32, 64, 4, 2, 80 * kKiB};
}

// Q4_0 weights pass through registers on their way in, so more than two stages would not help.
constexpr TileShape q4_0_tile_shape(gpu::Vendor vendor, bool int4_inputs) {
  if (vendor == gpu::Vendor::kRdna3) return {8, 64, int4_inputs ? 128 : 64, 2, 2, 50 * kKiB};
  return {4, 64, 128, 2, 2, 52 * kKiB};
}

// ---- The choice.

struct Workload {
  DType dtype;
  Layout layout;
  int rows;
  int experts;  // 0 when rows name none.
  int rows_per_token;
};

struct Plan {
  Kernel kernel;
  int group_rows;  // The most in a group. 1 means that rows are not sorted by expert.
  int64_t max_groups;
};

// Sorting costs a launch, and pays once enough rows can expect to share an expert. One token's never do.
constexpr bool sorting_pays(int tokens, int top_k) { return tokens >= (top_k == 1 ? 5 : 2); }

inline Kernel choose_kernel(const Workload& work, gpu::Vendor vendor, const gpu::Device& device) {
  // Routing is uneven, so a group should have room for twice the mean.
  const int64_t typical = work.experts > 1 ? lesser<int64_t>(ceil_div(2 * int64_t{work.rows}, work.experts),
                                                             work.rows / work.rows_per_token)
                                           : work.rows;
  if (has_rows(work.layout) && typical <= kStreamInputs) return Kernel::kStream;
  if (device.has_wgmma && work.dtype == DType::kBF16) {
    const bool fills_narrow = typical > tile_shape(vendor, Kernel::kNarrowTile, work.layout).inputs;
    // Many small groups do better on the portable tile, three of which share a processor.
    if (work.layout == Layout::kMxfp4Rows && typical <= 64 && (fills_narrow || work.experts == 0))
      return Kernel::kHopperNarrowTile;
    if (fills_narrow) return Kernel::kHopperWideTile;
  }
  return typical <= 64 ? Kernel::kNarrowTile : Kernel::kWideTile;
}

inline int group_capacity(Kernel kernel, Layout layout, gpu::Vendor vendor) {
  return kernel == Kernel::kStream ? kStreamInputs : tile_shape(vendor, kernel, layout).inputs;
}

inline Plan choose(const Workload& work, gpu::Vendor vendor, const gpu::Device& device) {
  const Kernel kernel = choose_kernel(work, vendor, device);
  const int capacity = group_capacity(kernel, work.layout, vendor);
  if (work.experts == 0) return {kernel, capacity, ceil_div(work.rows, capacity)};
  if (!sorting_pays(work.rows / work.rows_per_token, work.rows_per_token)) return {kernel, 1, work.rows};
  // Each expert in use may end in a part group.
  const int in_use = lesser(work.experts, work.rows);
  return {kernel, capacity, in_use + (work.rows - in_use) / capacity};
}

// How many ways to split the depth, when the tiles alone would leave processors idle.
inline int choose_depth_splits(TileShape shape, int64_t groups, int width, int depth,
                               const gpu::Device& device) {
  // Each split writes its sums and has them read again, which costs about as much as 4 of depth an input.
  return gpu::choose_splits(groups * ceil_div(width, shape.outputs()),
                            device.processors * shape.blocks_per_processor, ceil_div(depth, shape.depth),
                            /*max_splits=*/16, /*overhead=*/(256 + 4 * shape.inputs) / shape.depth,
                            /*merge=*/256 / shape.depth);
}

}  // namespace lanewise::linear_gpu
