// The primitives for AVX2 with FMA and F16C. scalar.h says what each one means.

inline constexpr int kLanes = 8;
inline constexpr int kRegisters = 16;
inline constexpr bool kHasPairDot = false;
inline constexpr int kNibbleRun = 4;

#include "arch/cpu/types_simd.h"
#include "arch/cpu/unmasked_simd.h"

LANEWISE_INLINE F32 fused_mul_add(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }
LANEWISE_INLINE F32 mul_add(F32 a, F32 b, F32 c) { return fused_mul_add(a, b, c); }
LANEWISE_INLINE F32 square_root(F32 x) { return _mm256_sqrt_ps(x); }

LANEWISE_INLINE F32 rounded(F32 x) {
  asm("" : "+x"(x));
  return x;
}

LANEWISE_INLINE uint32_t lane_bits(I32 holds) { return _mm256_movemask_ps(F32(holds)); }

LANEWISE_INLINE U32 widen(U16 x) { return U32(_mm256_cvtepu16_epi32(__m128i(x))); }

LANEWISE_INLINE U16 narrow(U32 x) {
  return U16(_mm_packus_epi32(_mm256_castsi256_si128(__m256i(x)), _mm256_extracti128_si256(__m256i(x), 1)));
}

LANEWISE_INLINE U32 load_bytes(const uint8_t* from) {
  return U32(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(from))));
}

LANEWISE_INLINE F32 from_f16(U16 half) { return _mm256_cvtph_ps(__m128i(half)); }
LANEWISE_INLINE U16 to_f16(F32 x) { return U16(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }

LANEWISE_INLINE F32 load_nibbles(const NibbleTable& table, const uint8_t* codes) {
  const U32 nibbles = splat(load<uint32_t>(codes)) >> U32{0, 4, 8, 12, 16, 20, 24, 28};
  const F32 magnitudes = F32(widen(load<U16>(table.values)) << 16);
  return F32(U32(_mm256_permutevar8x32_ps(magnitudes, __m256i(nibbles))) | (nibbles << 28 & 0x80000000));
}

LANEWISE_INLINE void look_up_nibbles(const NibbleTable& table, U32 codes, U32 (&pairs)[4]) {
  const __m256i low_bytes = _mm256_broadcastsi128_si256(load<__m128i>(table.low_bytes));
  const __m256i high_bytes = _mm256_broadcastsi128_si256(load<__m128i>(table.high_bytes));
  LANEWISE_UNROLL
  for (int i = 0; i < 2; ++i) {
    const __m256i nibbles = __m256i(codes >> 4 * i & 0x0F0F0F0F);
    const __m256i low = _mm256_shuffle_epi8(low_bytes, nibbles);
    const __m256i high = _mm256_shuffle_epi8(high_bytes, nibbles);
    pairs[2 * i] = U32(_mm256_unpacklo_epi8(low, high));
    pairs[2 * i + 1] = U32(_mm256_unpackhi_epi8(low, high));
  }
}

LANEWISE_INLINE F32 e8m0_by_quad(uint32_t bytes) {
  return _mm256_blend_ps(splat(kE8m0Values.values[bytes & 255]), splat(kE8m0Values.values[bytes >> 8 & 255]),
                         0xF0);
}

LANEWISE_INLINE I32 dot_bytes(const uint32_t* shared, const U32 (&own)[8]) {
  __m256i sums = _mm256_setzero_si256();
  LANEWISE_UNROLL
  for (int i = 0; i < 8; ++i) {
    sums = _mm256_add_epi16(sums, _mm256_maddubs_epi16(__m256i(splat(shared[i])), __m256i(own[i])));
  }
  return I32(_mm256_madd_epi16(sums, _mm256_set1_epi16(1)));
}
