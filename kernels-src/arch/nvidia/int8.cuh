// int8 on mma.sync, 32 of K at a time. Tiles and fragments are the 16-bit ones, with two bytes in place of
// each element.
#pragma once

#include "arch/nvidia/tiles.cuh"

namespace lanewise::gpu {

// Rounds to nearest, and saturates. The first value takes the lowest byte.
LANEWISE_DEVICE uint32_t pack_int8(float a, float b, float c, float d) {
  uint32_t bytes;
  asm("{ .reg .b32 high; cvt.pack.sat.s8.s32.b32 high, %4, %3, 0; cvt.pack.sat.s8.s32.b32 %0, %2, %1, high; }"
      : "=r"(bytes)
      : "r"(__float2int_rn(a)), "r"(__float2int_rn(b)), "r"(__float2int_rn(c)), "r"(__float2int_rn(d)));
  return bytes;
}

// Floats within 2^22 of this one are spaced by 1, so adding an integer to their bits adds it to their value.
// Integer sums that start from it therefore need no conversion to float.
inline constexpr float kInt8SumOrigin = 0x1.8p23f;
inline constexpr int kMaxInt8Terms = (1 << 22) / (127 * 127);

// The sums must have started from kInt8SumOrigin, and may take kMaxInt8Terms products in all.
LANEWISE_DEVICE void multiply_add_int8(Accumulator& sums, const FragmentA& lhs, const FragmentB& rhs) {
  LANEWISE_UNROLL
  for (int half = 0; half < 2; ++half) {
    int bits[4];
    LANEWISE_UNROLL
    for (int i = 0; i < 4; ++i) bits[i] = __float_as_int(sums.values[4 * half + i]);
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+r"(bits[0]), "+r"(bits[1]), "+r"(bits[2]), "+r"(bits[3])
        : "r"(lhs.pairs[0]), "r"(lhs.pairs[1]), "r"(lhs.pairs[2]), "r"(lhs.pairs[3]),
          "r"(rhs.pairs[2 * half]), "r"(rhs.pairs[2 * half + 1]));
    LANEWISE_UNROLL
    for (int i = 0; i < 4; ++i) sums.values[4 * half + i] = __int_as_float(bits[i]);
  }
}

// The largest of three such sums, any of which may be -inf. That is one instruction from sm_100 on. On sm_90
// it is one for integers, and the bits of these sums are in the same order as their values.
LANEWISE_DEVICE float largest_int8_sum(float a, float b, float c) {
#if __CUDA_ARCH__ == 900
  return __int_as_float(__vimax3_s32(__float_as_int(a), __float_as_int(b), __float_as_int(c)));
#else
  return fmaxf(fmaxf(a, b), c);
#endif
}

}  // namespace lanewise::gpu
