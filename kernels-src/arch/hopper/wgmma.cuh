// Hopper's asynchronous multiply. The four warps of a warpgroup issue it together, on 64 rows of A and a
// whole shared-memory tile of B. Each warp gets 16 rows of the result, as an array of Accumulators.
//
// All four warps must execute the same instruction. If they take two identical-looking branches, some sums
// are wrong.
#pragma once

#include "arch/nvidia/tiles.cuh"

// Only the sm_90a pass may see these instructions.
#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
#define LANEWISE_HAS_WGMMA 1
#else
#define LANEWISE_HAS_WGMMA 0
#endif

namespace lanewise::gpu::wgmma {

// wgmma and TMA use the async proxy. This fence shows them the shared-memory writes that this thread sees.
LANEWISE_DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Keeps the compiler from moving reads or writes of these registers across a begin or a wait.
LANEWISE_DEVICE void pin(FragmentA& lhs) {
  LANEWISE_UNROLL
  for (uint32_t& pair : lhs.pairs) asm volatile("" : "+r"(pair)::"memory");
}

LANEWISE_DEVICE void pin(Accumulator& sums) {
  LANEWISE_UNROLL
  for (int i = 0; i < Accumulator::kValues; ++i) asm volatile("" : "+f"(sums.values[i])::"memory");
}

template <class Held, int kCount>
LANEWISE_DEVICE void pin(Held (&all)[kCount]) {
  LANEWISE_UNROLL
  for (int i = 0; i < kCount; ++i) pin(all[i]);
}

// Starts a batch of multiplies. Pass the registers that it reads, so that they are written first.
template <class... Held>
LANEWISE_DEVICE void begin(Held&... read) {
  (pin(read), ...);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

LANEWISE_DEVICE void commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until at most kPending batches are in flight. Pass the accumulators that the finished ones wrote.
template <int kPending, class... Held>
LANEWISE_DEVICE void wait(Held&... written) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  (pin(written), ...);
}

// A matrix descriptor for 16 of a tile's K. The tile must be 1024-byte aligned, with 128-byte panels.
template <bool kIsMnMajor>
struct Descriptor {
  uint64_t bits;

  template <class Tile>
  LANEWISE_DEVICE Descriptor(Tile tile, uint32_t place) {
    static_assert(Tile::kPanelVectors == 8);
    constexpr uint64_t kSwizzle128 = uint64_t{1} << 62, kEightRowsApart = uint64_t{1024 / 16} << 32;
    constexpr uint32_t kPanelsApart = Tile::kRows * 128 / 16 << 16;
    bits = kSwizzle128 | kEightRowsApart |
           ((shared_address(tile.base) & 0x3FFFF) / 16 + (place / 16 + kPanelsApart));
  }
};

template <int kRows, int kTileK>
LANEWISE_DEVICE Descriptor<false> describe(KMajorTile<kRows, kTileK> tile, int k, uint32_t row = 0) {
  tile.base += row * 128;
  return {tile, tile.place(0, k / 8)};
}

template <int kTileK, int kRows>
LANEWISE_DEVICE Descriptor<true> describe(MnMajorTile<kTileK, kRows> tile, int k) {
  return {tile, tile.place(k, 0)};
}

// clang-format off
#define LANEWISE_TILE(i)                                                                              \
  "+f"(sums[i].values[0]), "+f"(sums[i].values[1]), "+f"(sums[i].values[2]), "+f"(sums[i].values[3]), \
  "+f"(sums[i].values[4]), "+f"(sums[i].values[5]), "+f"(sums[i].values[6]), "+f"(sums[i].values[7])
#define LANEWISE_SUMS_64 LANEWISE_TILE(0), LANEWISE_TILE(1), LANEWISE_TILE(2), LANEWISE_TILE(3)
#define LANEWISE_SUMS_128 LANEWISE_SUMS_64, LANEWISE_TILE(4), LANEWISE_TILE(5), LANEWISE_TILE(6), LANEWISE_TILE(7)
#define LANEWISE_NAMES_64                                                            \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "           \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define LANEWISE_NAMES_128 LANEWISE_NAMES_64 ", "                                    \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, " \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define LANEWISE_WGMMA_OF(type, n, rest, ...)                                                                    \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {" LANEWISE_NAMES_##n "}, " rest \
               : LANEWISE_SUMS_##n : __VA_ARGS__)
#define LANEWISE_WGMMA(...)                 \
  if constexpr (kIsBF16<T>) {               \
    LANEWISE_WGMMA_OF("bf16", __VA_ARGS__); \
  } else {                                  \
    LANEWISE_WGMMA_OF("f16", __VA_ARGS__);  \
  }
#define LANEWISE_FROM_REGISTERS \
  "r"(lhs.pairs[0]), "r"(lhs.pairs[1]), "r"(lhs.pairs[2]), "r"(lhs.pairs[3]), "l"(rhs.bits), "n"(int{kAdds}), "n"(int{kIsMnMajor})
// clang-format on

// sums += A B, or sums = A B without kAdds. A comes from registers here, and from shared memory below.
template <class T, bool kAdds = true, int kTiles, bool kIsMnMajor>
LANEWISE_DEVICE void multiply_add(Accumulator (&sums)[kTiles], const FragmentA& lhs,
                                  Descriptor<kIsMnMajor> rhs) {
  if constexpr (kTiles == 4) {
    LANEWISE_WGMMA(64, "{%32, %33, %34, %35}, %36, %37, 1, 1, %38;", LANEWISE_FROM_REGISTERS)
  } else {
    static_assert(kTiles == 8);
    LANEWISE_WGMMA(128, "{%64, %65, %66, %67}, %68, %69, 1, 1, %70;", LANEWISE_FROM_REGISTERS)
  }
}

template <class T, bool kAdds = true, int kTiles>
LANEWISE_DEVICE void multiply_add(Accumulator (&sums)[kTiles], Descriptor<false> lhs, Descriptor<false> rhs) {
  if constexpr (kTiles == 4) {
    LANEWISE_WGMMA(64, "%32, %33, %34, 1, 1, 0, 0;", "l"(lhs.bits), "l"(rhs.bits), "n"(int{kAdds}))
  } else {
    static_assert(kTiles == 8);
    LANEWISE_WGMMA(128, "%64, %65, %66, 1, 1, 0, 0;", "l"(lhs.bits), "l"(rhs.bits), "n"(int{kAdds}))
  }
}

#undef LANEWISE_TILE
#undef LANEWISE_SUMS_64
#undef LANEWISE_SUMS_128
#undef LANEWISE_NAMES_64
#undef LANEWISE_NAMES_128
#undef LANEWISE_WGMMA_OF
#undef LANEWISE_WGMMA
#undef LANEWISE_FROM_REGISTERS

}  // namespace lanewise::gpu::wgmma
