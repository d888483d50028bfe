// The primitives in plain C++, for any machine. This file says what each one means.

inline constexpr int kLanes = 4;
inline constexpr int kRegisters = 16;
inline constexpr bool kHasPairDot = false;
// How many consecutive codes look_up_nibbles leaves in one lane.
inline constexpr int kNibbleRun = 8;

#include "arch/cpu/types_simd.h"
#include "arch/cpu/unmasked_simd.h"

// a * b + c, rounded once: the same bits on every instruction set.
LANEWISE_INLINE F32 fused_mul_add(F32 a, F32 b, F32 c) {
  for (int i = 0; i < kLanes; ++i) c[i] = std::fma(a[i], b[i], c[i]);
  return c;
}

// a * b + c, rounded once or twice, whichever is faster.
LANEWISE_INLINE F32 mul_add(F32 a, F32 b, F32 c) { return a * b + c; }

LANEWISE_INLINE F32 square_root(F32 x) {
  for (int i = 0; i < kLanes; ++i) x[i] = std::sqrt(x[i]);
  return x;
}

// Keeps a product from being fused into a later addition.
LANEWISE_INLINE F32 rounded(F32 x) {
  asm("" : "+m"(x));
  return x;
}

// Bit i is set if a comparison held in lane i.
LANEWISE_INLINE uint32_t lane_bits(I32 holds) {
  return (holds[0] & 1) | (holds[1] & 2) | (holds[2] & 4) | (holds[3] & 8);
}

LANEWISE_INLINE U32 widen(U16 x) { return __builtin_convertvector(x, U32); }

// Each lane is below 2^16.
LANEWISE_INLINE U16 narrow(U32 x) { return __builtin_convertvector(x, U16); }

// One byte for each lane.
LANEWISE_INLINE U32 load_bytes(const uint8_t* from) { return U32{from[0], from[1], from[2], from[3]}; }

LANEWISE_INLINE F32 from_f16(U16 half) {
  const U32 bits = widen(half), magnitude = bits & 0x7FFF;
  const U32 subnormal = U32(__builtin_convertvector(I32(magnitude), F32) * 0x1p-24f);
  const U32 normal = (magnitude << 13) + ((127 - 15) << 23);
  const U32 special = normal | 0x7F800000;
  return F32((magnitude < 0x0400   ? subnormal
              : magnitude < 0x7C00 ? normal
                                   : special) |
             (bits & 0x8000) << 16);
}

// Rounds to nearest, ties to even.
LANEWISE_INLINE U16 to_f16(F32 x) {
  const U32 bits = U32(x), magnitude = bits & 0x7FFFFFFF;
  // Floats near 0.5 are spaced as f16's subnormals are, so the addition does the rounding.
  const U32 subnormal = U32(F32(magnitude) + 0.5f) - U32(splat(0.5f));
  const U32 normal = (magnitude - ((127 - 15) << 23) + 0x0FFF + (magnitude >> 13 & 1)) >> 13;
  const U32 special = x == x ? splat(0x7C00u) : 0x7E00 | (magnitude >> 13 & 0x01FF);
  const U32 half = F32(magnitude) < 0x1p-14f ? subnormal : F32(magnitude) < 0x1p16f ? normal : special;
  return narrow(half | (bits >> 16 & 0x8000));
}

// The values of kLanes consecutive codes, low nibble first. Bit 3 of a code must be its sign.
LANEWISE_INLINE F32 load_nibbles(const NibbleTable& table, const uint8_t* codes) {
  const uint16_t* values = table.values;
  return F32(U32{values[codes[0] & 15], values[codes[0] >> 4], values[codes[1] & 15], values[codes[1] >> 4]}
             << 16);
}

// Each lane holds 8 codes. pairs[i] gets the bf16 value of code i in its low half, and of code i + 4 in its
// high half. Where kNibbleRun is 4, the codes also move within each quad (four lanes, 32 codes): lane j gets
// the four from 4j and the four from 16 + 4j.
LANEWISE_INLINE void look_up_nibbles(const NibbleTable& table, U32 codes, U32 (&pairs)[4]) {
  LANEWISE_UNROLL
  for (int i = 0; i < 4; ++i) {
    const auto pair = [&](uint32_t word) {
      return table.values[word >> 4 * i & 15] | uint32_t{table.values[word >> (4 * i + 16) & 15]} << 16;
    };
    pairs[i] = U32{pair(codes[0]), pair(codes[1]), pair(codes[2]), pair(codes[3])};
  }
}

// Lanes 4q to 4q + 3 get the value of byte q of `bytes`, as an E8M0 power of two.
LANEWISE_INLINE F32 e8m0_by_quad(uint32_t bytes) { return splat(kE8m0Values.values[bytes & 255]); }

// In each lane, the dot product of 32 bytes in [0, 15], which all lanes share, and 32 bytes in [-8, 7].
LANEWISE_INLINE I32 dot_bytes(const uint32_t* shared, const U32 (&own)[8]) {
  using I16 = int16_t __attribute__((vector_size(4 * kLanes)));
  I16 sums{};
  for (int i = 0; i < 8; ++i) {
    const I16 a = I16(splat(shared[i]));
    sums += (a & 15) * (I16(own[i] << 8) >> 8) + (a >> 8) * (I16(own[i]) >> 8);
  }
  return (I32(U32(sums) << 16) >> 16) + (I32(sums) >> 16);
}
