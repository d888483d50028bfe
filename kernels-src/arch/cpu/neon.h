// The primitives for AArch64's NEON. scalar.h says what each one means.

inline constexpr int kLanes = 4;
inline constexpr int kRegisters = 32;
inline constexpr bool kHasPairDot = false;
inline constexpr int kNibbleRun = 8;

#include "arch/cpu/types_simd.h"
#include "arch/cpu/unmasked_simd.h"

LANEWISE_INLINE F32 fused_mul_add(F32 a, F32 b, F32 c) {
  return F32(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b)));
}

LANEWISE_INLINE F32 mul_add(F32 a, F32 b, F32 c) { return fused_mul_add(a, b, c); }
LANEWISE_INLINE F32 square_root(F32 x) { return F32(vsqrtq_f32(float32x4_t(x))); }

LANEWISE_INLINE F32 rounded(F32 x) {
  asm("" : "+w"(x));
  return x;
}

LANEWISE_INLINE uint32_t lane_bits(I32 holds) { return vaddvq_u32(uint32x4_t(holds & I32{1, 2, 4, 8})); }

LANEWISE_INLINE U32 widen(U16 x) { return U32(vmovl_u16(uint16x4_t(x))); }
LANEWISE_INLINE U16 narrow(U32 x) { return U16(vmovn_u32(uint32x4_t(x))); }

LANEWISE_INLINE U32 load_bytes(const uint8_t* from) {
  return widen(U16(vget_low_u16(vmovl_u8(vcreate_u8(load<uint32_t>(from))))));
}

LANEWISE_INLINE F32 from_f16(U16 half) { return F32(vcvt_f32_f16(float16x4_t(half))); }
LANEWISE_INLINE U16 to_f16(F32 x) { return U16(vcvt_f16_f32(float32x4_t(x))); }

LANEWISE_INLINE F32 load_nibbles(const NibbleTable& table, const uint8_t* codes) {
  const U32 nibbles = splat(uint32_t{load<uint16_t>(codes)}) >> U32{0, 4, 8, 12} & 15;
  // An index past the table gives a zero byte.
  const U32 indices = nibbles * 0x01010000 + 0x1000FFFF;
  const uint8x16x2_t bytes{{vld1q_u8(table.low_bytes), vld1q_u8(table.high_bytes)}};
  return F32(vqtbl2q_u8(bytes, uint8x16_t(indices)));
}

LANEWISE_INLINE void look_up_nibbles(const NibbleTable& table, U32 codes, U32 (&pairs)[4]) {
  const uint8x16_t bytes = uint8x16_t(codes);
  LANEWISE_UNROLL
  for (int i = 0; i < 2; ++i) {
    const uint8x16_t nibbles = i == 0 ? vandq_u8(bytes, vdupq_n_u8(15)) : vshrq_n_u8(bytes, 4);
    const uint8x16_t low = vqtbl1q_u8(vld1q_u8(table.low_bytes), nibbles);
    const uint8x16_t high = vqtbl1q_u8(vld1q_u8(table.high_bytes), nibbles);
    pairs[i] = U32(vtrn1q_u8(low, high));
    pairs[i + 2] = U32(vtrn2q_u8(low, high));
  }
}

LANEWISE_INLINE F32 e8m0_by_quad(uint32_t bytes) { return splat(kE8m0Values.values[bytes & 255]); }

LANEWISE_INLINE I32 dot_bytes(const uint32_t* shared, const U32 (&own)[8]) {
  int16x8_t sums = vdupq_n_s16(0);
  LANEWISE_UNROLL
  for (int i = 0; i < 8; ++i) {
    sums = vpadalq_s8(sums, vmulq_s8(int8x16_t(splat(shared[i])), int8x16_t(own[i])));  // |product| <= 120
  }
  return I32(vpaddlq_s16(sums));
}
