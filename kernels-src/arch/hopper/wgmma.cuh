// Hopper's asynchronous multiply. Four warps issue it together, on 64 lines of the Lhs and a whole tile as
// the Rhs. A warp's sums are laid out as a row of Accumulators.
//
// The four must reach the same instruction. From two branches that look alike, some get wrong sums.
#pragma once

#include "arch/nvidia/tiles.cuh"

// Only the sm_90a pass may see these instructions.
#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
#define LANEWISE_HAS_WGMMA 1
#else
#define LANEWISE_HAS_WGMMA 0
#endif

namespace lanewise::gpu::wgmma {

// Lets the tensor cores see every write to shared memory that this thread can.
LANEWISE_DEVICE void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Stops the compiler from moving a computation or a use of these registers across a begin or a wait.
LANEWISE_DEVICE void pin(Lhs& lhs) {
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

// Opens a batch, once the registers that it reads are written.
template <class... Held>
LANEWISE_DEVICE void begin(Held&... read) {
  (pin(read), ...);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

LANEWISE_DEVICE void commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all but the last kPending batches. Name the sums that they wrote.
template <int kPending, class... Held>
LANEWISE_DEVICE void wait(Held&... written) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  (pin(written), ...);
}

// Sixteen of a tile's depth. The tile must start on a 1024-byte boundary, and have full panels.
template <bool kIsColumns>
struct Descriptor {
  uint64_t bits;

  template <class Tile>
  LANEWISE_DEVICE Descriptor(Tile tile, uint32_t place) {
    static_assert(Tile::kPanelPieces == 8);
    constexpr uint64_t kSwizzle128 = uint64_t{1} << 62, kEightLinesApart = uint64_t{1024 / 16} << 32;
    constexpr uint32_t kPanelsApart = Tile::kLines * 128 / 16 << 16;
    bits = kSwizzle128 | kEightLinesApart |
           ((shared_address(tile.base) & 0x3FFFF) / 16 + (place / 16 + kPanelsApart));
  }
};

template <int kLines, int kDepth>
LANEWISE_DEVICE Descriptor<false> describe(RowTile<kLines, kDepth> tile, int depth, uint32_t line = 0) {
  tile.base += line * 128;
  return {tile, tile.place(0, depth / 8)};
}

template <int kDepth, int kLines>
LANEWISE_DEVICE Descriptor<true> describe(ColumnTile<kDepth, kLines> tile, int depth) {
  return {tile, tile.place(depth, 0)};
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
  "r"(lhs.pairs[0]), "r"(lhs.pairs[1]), "r"(lhs.pairs[2]), "r"(lhs.pairs[3]), "l"(rhs.bits), "n"(int{kAdds}), "n"(int{kIsColumns})
// clang-format on

// Without kAdds, the product replaces the sums.
template <class T, bool kAdds = true, int kTiles, bool kIsColumns>
LANEWISE_DEVICE void multiply_add(Accumulator (&sums)[kTiles], const Lhs& lhs, Descriptor<kIsColumns> rhs) {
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
