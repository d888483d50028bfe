// Which linear kernel runs on a GPU, with what tiles and how many splits.
//
// Rows that share an expert form groups, and a group reads the expert's weights once. Small groups go to the
// GEMV kernel, which is bound by memory, and larger ones to the GEMM kernel.
#pragma once

#include "arch/vendor.h"
#include "arch/waves.h"
#include "linear/params.h"

namespace lanewise::linear_gpu {

// Which dimension of this product is contiguous in the weights. The backward pass exchanges K and N.
enum class Orientation { kKMajor, kNMajor };

constexpr Orientation orientation_of(const Weights& weights, bool backward) {
  return weights.is_transposed == backward ? Orientation::kKMajor : Orientation::kNMajor;
}

enum class Kernel { kGemv, kNarrowTile, kWideTile, kHopperNarrowTile, kHopperWideTile };

constexpr bool is_hopper(Kernel kernel) {
  return kernel == Kernel::kHopperNarrowTile || kernel == Kernel::kHopperWideTile;
}

// ---- The GEMV kernel: each warp has 256 of K, and a block has at most 16 warps. A longer K takes passes.

inline constexpr int kGemvInputs = 8, kGemvK = 256, kGemvWarps = 16;

// How many of its warps an SM has registers for.
constexpr int resident_gemv_warps(gpu::Vendor vendor) { return vendor == gpu::Vendor::kNvidia ? 16 : 24; }

// Room for a warp's partial sums. On NVIDIA its inputs pass through the same memory.
constexpr int gemv_warp_bytes(gpu::Vendor vendor) { return vendor == gpu::Vendor::kNvidia ? 4096 : 2048; }

struct GemvShape {
  int warps, passes, blocks_per_sm, shared_bytes;
};

constexpr GemvShape gemv_shape(gpu::Vendor vendor, int size_k) {
  const int slices = ceil_div(size_k, kGemvK), resident = resident_gemv_warps(vendor);
  int passes = ceil_div(slices, kGemvWarps), warps = ceil_div(slices, passes);
  // RDNA3 needs 16 waves on a WGP to hide latency, and two blocks of 13 to 15 waves do not fit.
  while (vendor == gpu::Vendor::kRdna3 && resident / warps * warps < 16) warps = ceil_div(slices, ++passes);
  return {warps, passes, resident / warps, (warps + (passes > 1)) * gemv_warp_bytes(vendor)};
}

// ---- The GEMM kernel: each warp has 32 outputs for all of the tile's inputs, so a weight is decoded once.

inline constexpr int kWarpOutputs = 32;

struct TileShape {
  int warps, inputs;
  int size_k;  // Of one stage.
  int stages;
  int blocks_per_sm;
  int shared_bytes;  // A bound, which the kernel asserts.

  constexpr int outputs() const { return warps * kWarpOutputs; }
  constexpr int threads() const { return warps * gpu::kLanes; }
};

inline constexpr int kKiB = 1024;

constexpr TileShape tile_shape(gpu::Vendor vendor, Kernel kernel, WeightFormat format,
                               Orientation orientation) {
  const bool is_packed =
      format == WeightFormat::kMxfp4;  // Planar weights are decoded on their way to a stage.
  const bool packs_k = is_packed && orientation == Orientation::kKMajor, wide = kernel == Kernel::kWideTile;
  if (kernel == Kernel::kHopperWideTile) return {8, 128, packs_k ? 128 : 64, 4, 1, 227 * kKiB};
  if (kernel == Kernel::kHopperNarrowTile) return {8, 64, 128, 4, 1, 227 * kKiB};
  // Below 64 inputs, decoding would take more of RDNA3's time than WMMA does.
  if (vendor == gpu::Vendor::kRdna3) return {8, wide ? 128 : 64, packs_k ? 64 : 32, 2, 2, 48 * kKiB};
  // They pass through registers, so more blocks hide their latency where more stages would not.
  if (format == WeightFormat::kPlanar && !wide) return {4, 32, 64, 2, 4, 40 * kKiB};
  if (wide) return {4, 128, 64, is_packed ? 4 : 3, 2, 96 * kKiB};
  if (packs_k) return {4, 64, 128, 3, 3, 72 * kKiB};
  return {4, 32, 64, 4, is_packed ? 3 : 2, 80 * kKiB};
}

// Whether Hopper's kernels for these weights can sum their own splits of K, in a cluster.
LANEWISE_INLINE constexpr bool can_add_splits(WeightFormat format, Orientation orientation) {
  return format == WeightFormat::kMxfp4 && orientation == Orientation::kKMajor;
}

// Q4_0 blocks pass through registers on their way to shared memory, so a third stage would not help.
constexpr TileShape w4a4_tile_shape(gpu::Vendor vendor) {
  return {vendor == gpu::Vendor::kRdna3 ? 8 : 4, 64, 128, 2, 2, 50 * kKiB};
}

// ---- The choice.

struct Workload {
  DType dtype;
  WeightFormat format;
  Orientation orientation;
  int rows;
  int experts;  // 0 when rows name none.
  int rows_per_token;
};

constexpr TileShape tile_shape(gpu::Vendor vendor, Kernel kernel, const Workload& work) {
  return tile_shape(vendor, kernel, work.format, work.orientation);
}

struct Plan {
  Kernel kernel;
  int group_rows;  // The most in a group. 1 means that rows are not sorted by expert.
  int64_t max_groups;
};

// Sorting costs a launch, and pays once enough rows are likely to share an expert. The rows of one token
// never do. The thresholds were measured on an H100.
constexpr bool sorting_pays(int tokens, int top_k) { return tokens >= (top_k == 1 ? 5 : 2); }

inline Kernel choose_kernel(const Workload& work, gpu::Vendor vendor, const gpu::Device& device) {
  // Routing is uneven, so a group should have room for twice the mean.
  const int64_t typical = work.experts > 1 ? lesser<int64_t>(ceil_div(2 * int64_t{work.rows}, work.experts),
                                                             work.rows / work.rows_per_token)
                                           : work.rows;
  const bool is_k_major = work.orientation == Orientation::kKMajor;
  // On NVIDIA, two passes of the GEMV kernel over planar weights take less than one of the GEMM kernel.
  const int passes = work.format == WeightFormat::kPlanar && vendor == gpu::Vendor::kNvidia ? 2 : 1;
  if (is_k_major && typical <= passes * kGemvInputs) return Kernel::kGemv;
  const bool packs_k = work.format == WeightFormat::kMxfp4 && is_k_major;
  if (device.has_wgmma && work.dtype == DType::kBF16 && work.format != WeightFormat::kPlanar) {
    // Many small groups do better on the portable kernel, which fits three blocks on an SM.
    if (packs_k && typical <= 64 && (typical > 32 || work.experts == 0)) return Kernel::kHopperNarrowTile;
    if (typical > 32) return Kernel::kHopperWideTile;
  }
  // MXFP4's narrow tile skips absent inputs, so it stays ahead for longer among uneven groups.
  const int most_narrow = packs_k && vendor == gpu::Vendor::kNvidia ? (work.experts > 1 ? 512 : 128) : 64;
  return typical <= most_narrow ? Kernel::kNarrowTile : Kernel::kWideTile;
}

inline Plan choose(const Workload& work, gpu::Vendor vendor, const gpu::Device& device) {
  const Kernel kernel = choose_kernel(work, vendor, device);
  const int capacity = kernel == Kernel::kGemv ? kGemvInputs : tile_shape(vendor, kernel, work).inputs;
  if (work.experts == 0) return {kernel, capacity, ceil_div(work.rows, capacity)};
  if (!sorting_pays(work.rows / work.rows_per_token, work.rows_per_token)) return {kernel, 1, work.rows};
  // Each expert in use may end in a partly filled group.
  const int in_use = lesser(work.experts, work.rows);
  return {kernel, capacity, in_use + (work.rows - in_use) / capacity};
}

// Whether a product with no experts should expand its weight, a slab at a time, for torch's GEMM.
constexpr bool prefers_slabs(const Workload& work, int64_t weights, gpu::Vendor vendor,
                             const gpu::Device& device) {
  // Our kernel ends a smaller product in less time than the host takes to call torch's.
  constexpr int64_t kFewestMultipliesPerSm = 1 << 24;
  if (weights < ceil_div(kFewestMultipliesPerSm * device.sm_count, int64_t{work.rows})) return false;
  if (work.format == WeightFormat::kPlanar) return work.rows >= 256;
  // MXFP4 decodes cheaply, so only a GEMM with instructions that ours lacks repays the expansion. f16 could
  // not hold its scales.
  return work.format == WeightFormat::kMxfp4 && vendor == gpu::Vendor::kNvidia && !device.has_wgmma &&
         work.dtype == DType::kBF16 && work.rows >= 512;
}

// How many ways to split K, when the output tiles alone would leave SMs idle.
inline int choose_split_k(TileShape shape, int64_t groups, int size_n, int size_k,
                          const gpu::Device& device) {
  // A split's sums are written and read back, which costs about as much as 4 more of K for each input.
  return gpu::choose_splits(groups * ceil_div(size_n, shape.outputs()), device.sm_count * shape.blocks_per_sm,
                            ceil_div(size_k, shape.size_k),
                            /*max_splits=*/16, /*overhead=*/(256 + 4 * shape.inputs) / shape.size_k,
                            /*merge=*/256 / shape.size_k);
}

}  // namespace lanewise::linear_gpu
