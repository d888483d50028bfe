// wgmma on e4m3 and int8, 32 of K at a time. Tiles and fragments are the 16-bit ones, with two bytes in place
// of each element. Both operands must be K-major.
#pragma once

#include "arch/hopper/pipeline.cuh"
#include "arch/hopper/wgmma.cuh"

namespace lanewise::gpu {

// Rounds to nearest, and saturates. The first value takes the lowest byte.
LANEWISE_DEVICE uint32_t pack_e4m3(float a, float b, float c, float d) {
  uint32_t bytes;
  asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, "
      "%3;\n"
      "mov.b32 %0, {low, high}; }"
      : "=r"(bytes)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return bytes;
}

// A bulk TMA copy of bytes that already have the stage's layout. The calling thread is the only producer.
template <int kStages>
LANEWISE_DEVICE void fill_stage(StageRing<kStages> ring, uint32_t iteration, uint32_t offset,
                                const void* from, uint32_t bytes) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
          shared_address(offset)),
      "l"(from), "r"(bytes), "r"(ring.expect_bytes(iteration, bytes))
      : "memory");
  ring.mark_full(iteration);
}

namespace wgmma {

// Laid out as an Accumulator.
struct IntegerSums {
  int values[Accumulator::kValues];
};

LANEWISE_DEVICE void pin(IntegerSums& sums) {
  LANEWISE_UNROLL
  for (int& value : sums.values) asm volatile("" : "+r"(value)::"memory");
}

// clang-format off
#define LANEWISE_TILE(kind, i)                                                                        \
  kind(sums[i].values[0]), kind(sums[i].values[1]), kind(sums[i].values[2]), kind(sums[i].values[3]), \
  kind(sums[i].values[4]), kind(sums[i].values[5]), kind(sums[i].values[6]), kind(sums[i].values[7])
#define LANEWISE_WGMMA(types, kind, rest, ...)                                                                   \
  asm volatile("wgmma.mma_async.sync.aligned.m64n128k32." types " {"                                             \
               "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "                          \
               "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, "                \
               "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, "                \
               "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63}, " rest          \
               : LANEWISE_TILE(kind, 0), LANEWISE_TILE(kind, 1), LANEWISE_TILE(kind, 2), LANEWISE_TILE(kind, 3), \
                 LANEWISE_TILE(kind, 4), LANEWISE_TILE(kind, 5), LANEWISE_TILE(kind, 6), LANEWISE_TILE(kind, 7)  \
               : __VA_ARGS__, "l"(rhs.bits), "n"(int{kAdds}))
// clang-format on

// For e4m3. The tensor cores keep only about 14 bits of these sums, so accumulate only a short K in them.
template <bool kAdds>
LANEWISE_DEVICE void multiply_add_bytes(Accumulator (&sums)[8], Descriptor<false> lhs,
                                        Descriptor<false> rhs) {
  LANEWISE_WGMMA("f32.e4m3.e4m3", "+f", "%64, %65, %66, 1, 1;", "l"(lhs.bits));
}

// Compute the A fragment anew before each batch. nvcc 13.0 has overwritten the registers of one that a loop
// still needed.
template <bool kAdds>
LANEWISE_DEVICE void multiply_add_bytes(Accumulator (&sums)[8], const FragmentA& lhs, Descriptor<false> rhs) {
  LANEWISE_WGMMA("f32.e4m3.e4m3", "+f", "{%64, %65, %66, %67}, %68, %69, 1, 1;", "r"(lhs.pairs[0]),
                 "r"(lhs.pairs[1]), "r"(lhs.pairs[2]), "r"(lhs.pairs[3]));
}

template <bool kAdds>
LANEWISE_DEVICE void multiply_add_bytes(IntegerSums (&sums)[8], Descriptor<false> lhs,
                                        Descriptor<false> rhs) {
  LANEWISE_WGMMA("s32.s8.s8", "+r", "%64, %65, %66;", "l"(lhs.bits));
}

#undef LANEWISE_TILE
#undef LANEWISE_WGMMA

}  // namespace wgmma
}  // namespace lanewise::gpu
