// Hopper's asynchronous multiply. Four warps issue it together: each gives an Lhs from its registers, and all
// share a whole RowTile as the Rhs. The sums are laid out as a row of Accumulators.
#pragma once

#include "arch/nvidia/tiles.cuh"

// Only the sm_90a pass may see these instructions.
#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
#define LANEWISE_HAS_WGMMA 1
#else
#define LANEWISE_HAS_WGMMA 0
#endif

namespace lanewise::gpu::wgmma {

// Makes this thread's writes to shared memory visible to the tensor cores. A sync_block must follow.
LANEWISE_DEVICE void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Opens a batch, once its registers are written.
LANEWISE_DEVICE void begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
LANEWISE_DEVICE void commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
LANEWISE_DEVICE void wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Stops the compiler from moving a use of these registers across a begin or a wait.
LANEWISE_DEVICE void pin(Accumulator& sums) {
  LANEWISE_UNROLL
  for (float& value : sums.values) asm volatile("" : "+f"(value)::"memory");
}

LANEWISE_DEVICE void pin(Lhs& lhs) {
  LANEWISE_UNROLL
  for (uint32_t& pair : lhs.pairs) asm volatile("" : "+r"(pair)::"memory");
}

// Names 16 of a tile's depth. The tile must start on a 1024-byte boundary.
template <int kLines, int kDepth>
LANEWISE_DEVICE uint64_t describe(RowTile<kLines, kDepth> tile, int depth) {
  static_assert(kDepth % 64 == 0);
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62, kEightLinesApart = uint64_t{1024 / 16} << 32;
  const uint32_t start = (shared_address(tile.base) & 0x3FFFF) / 16;
  return kSwizzle128 | kEightLinesApart | (start + tile.place(0, depth / 8) / 16);
}

// bf16 only.
template <int kTiles>
LANEWISE_DEVICE void multiply_add(Accumulator (&sums)[kTiles], const Lhs& lhs, uint64_t rhs) {
  static_assert(kTiles == 4 || kTiles == 8);
#define LANEWISE_SUMS(i)                                                                              \
  "+f"(sums[i].values[0]), "+f"(sums[i].values[1]), "+f"(sums[i].values[2]), "+f"(sums[i].values[3]), \
      "+f"(sums[i].values[4]), "+f"(sums[i].values[5]), "+f"(sums[i].values[6]), "+f"(sums[i].values[7])
  if constexpr (kTiles == 4) {
    asm volatile(
        "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {"
        "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
        "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, "
        "{%32, %33, %34, %35}, %36, 1, 1, 1, 0;"
        : LANEWISE_SUMS(0), LANEWISE_SUMS(1), LANEWISE_SUMS(2), LANEWISE_SUMS(3)
        : "r"(lhs.pairs[0]), "r"(lhs.pairs[1]), "r"(lhs.pairs[2]), "r"(lhs.pairs[3]), "l"(rhs));
  } else {
    asm volatile(
        "wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {"
        "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
        "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, "
        "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, "
        "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63}, "
        "{%64, %65, %66, %67}, %68, 1, 1, 1, 0;"
        : LANEWISE_SUMS(0), LANEWISE_SUMS(1), LANEWISE_SUMS(2), LANEWISE_SUMS(3), LANEWISE_SUMS(4),
          LANEWISE_SUMS(5), LANEWISE_SUMS(6), LANEWISE_SUMS(7)
        : "r"(lhs.pairs[0]), "r"(lhs.pairs[1]), "r"(lhs.pairs[2]), "r"(lhs.pairs[3]), "l"(rhs));
  }
#undef LANEWISE_SUMS
}

}  // namespace lanewise::gpu::wgmma
