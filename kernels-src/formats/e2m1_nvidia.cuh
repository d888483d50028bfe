// Widens E2M1 codes on NVIDIA, for MXFP4 and NVFP4.
#pragma once

#include "arch/gpu.cuh"

namespace lanewise::gpu {

// Widens eight E2M1 codes by moving bits alone. The sign goes to the sign bit, the two exponent bits to the
// bottom of the exponent, and the mantissa bit just below them. That gives the code's value times 2^-126 in
// bf16, or 2^-14 in f16, subnormals included. Pair j of the result holds codes j and j + 4.
template <class T>
LANEWISE_DEVICE Vector16 spread_codes(uint32_t codes) {
  if constexpr (kIsBF16<T>) {
    constexpr uint32_t kMagnitudes = 0x01DC01DCu, kKeep = 0x81C081C0u;
    const uint32_t low = select_bits<kMagnitudes>(codes << 2, codes << 8);
    const uint32_t high = select_bits<kMagnitudes>(codes >> 6, codes);
    return {{low << 4 & kKeep, low & kKeep, high << 4 & kKeep, high & kKeep}};
  } else {
    constexpr uint32_t kSigns = 0x80808080u, kKeep = 0x8E008E00u;
    const uint32_t even = select_bits<kSigns>(codes << 4, codes << 1);
    const uint32_t odd = select_bits<kSigns>(codes, codes >> 3);
    return {{even << 8 & kKeep, odd << 8 & kKeep, even & kKeep, odd & kKeep}};
  }
}

template <class T>
LANEWISE_DEVICE Vector16 scale_pairs(Vector16 pairs, uint32_t factors) {
  LANEWISE_UNROLL
  for (uint32_t& pair : pairs.word) pair = multiply_pairs<T>(pair, factors);
  return pairs;
}

// Copies one half of a pair into both. As a mov, ptxas folds it into the multiply's operand.
LANEWISE_DEVICE uint32_t twice(uint32_t pair, int half) {
  uint16_t halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(pair));
  asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(halves[half]));
  return pair;
}

// Matches spread_codes: pair j holds inputs j and j + 4.
struct E2m1Order {
  LANEWISE_DEVICE static Vector16 arrange(Vector16 x) {
    return {{__byte_perm(x.word[0], x.word[2], 0x5410), __byte_perm(x.word[0], x.word[2], 0x7632),
             __byte_perm(x.word[1], x.word[3], 0x5410), __byte_perm(x.word[1], x.word[3], 0x7632)}};
  }
};

}  // namespace lanewise::gpu
