// The primitives for AVX-512 F, BW, DQ and VL. scalar.h says what each one means.

inline constexpr int kLanes = 16;
inline constexpr int kRegisters = 32;
inline constexpr bool kHasPairDot = true;
inline constexpr int kNibbleRun = 8;

#include "arch/cpu/types_simd.h"

// The unmasked forms of several intrinsics make GCC 12 warn of an uninitialized value in its own header.
inline constexpr __mmask16 kAllLanes = 0xFFFF;

inline constexpr bool kHasMasks = true;

LANEWISE_INLINE __mmask64 first_bytes(int bytes) {
  return bytes == 64 ? ~uint64_t{0} : (uint64_t{1} << bytes) - 1;
}

LANEWISE_INLINE U32 load_first(const void* from, int bytes) {
  return U32(_mm512_maskz_loadu_epi8(first_bytes(bytes), from));
}

LANEWISE_INLINE void store_first(void* to, int bytes, U32 vector) {
  _mm512_mask_storeu_epi8(to, first_bytes(bytes), __m512i(vector));
}

LANEWISE_INLINE F32 fused_mul_add(F32 a, F32 b, F32 c) { return _mm512_fmadd_ps(a, b, c); }
LANEWISE_INLINE F32 mul_add(F32 a, F32 b, F32 c) { return fused_mul_add(a, b, c); }
LANEWISE_INLINE F32 square_root(F32 x) { return _mm512_maskz_sqrt_ps(kAllLanes, x); }

LANEWISE_INLINE F32 rounded(F32 x) {
  asm("" : "+v"(x));
  return x;
}

LANEWISE_INLINE uint32_t lane_bits(I32 holds) { return _mm512_movepi32_mask(__m512i(holds)); }

LANEWISE_INLINE U32 widen(U16 x) { return U32(_mm512_maskz_cvtepu16_epi32(kAllLanes, __m256i(x))); }
LANEWISE_INLINE U16 narrow(U32 x) { return U16(_mm512_maskz_cvtepi32_epi16(kAllLanes, __m512i(x))); }

LANEWISE_INLINE U32 load_bytes(const uint8_t* from) {
  return U32(_mm512_maskz_cvtepu8_epi32(kAllLanes, load<__m128i>(from)));
}

LANEWISE_INLINE F32 from_f16(U16 half) { return _mm512_maskz_cvtph_ps(kAllLanes, __m256i(half)); }
LANEWISE_INLINE U16 to_f16(F32 x) {
  return U16(_mm512_maskz_cvtps_ph(kAllLanes, x, _MM_FROUND_TO_NEAREST_INT));
}

LANEWISE_INLINE F32 load_nibbles(const NibbleTable& table, const uint8_t* codes) {
  const U32 order{0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5, 6, 6, 7, 7};
  const U32 bytes = U32(_mm512_shuffle_epi8(_mm512_set1_epi64(load<int64_t>(codes)), __m512i(order)));
  const U32 nibbles = bytes >> U32{0, 4, 0, 4, 0, 4, 0, 4, 0, 4, 0, 4, 0, 4, 0, 4};
  return _mm512_maskz_permutexvar_ps(kAllLanes, __m512i(nibbles), F32(widen(load<U16>(table.values)) << 16));
}

LANEWISE_INLINE void look_up_nibbles(const NibbleTable& table, U32 codes, U32 (&pairs)[4]) {
  // vpermw reads five bits of each index. With the table stored twice, the fifth need not be masked off.
  const __m512i values = _mm512_maskz_broadcast_i32x8(kAllLanes, load<__m256i>(table.values));
  asm("" : "+v"(codes));  // Without this, GCC reloads the codes for each shift.
  LANEWISE_UNROLL
  for (int i = 0; i < 4; ++i) pairs[i] = U32(_mm512_permutexvar_epi16(__m512i(codes >> 4 * i), values));
}

LANEWISE_INLINE F32 e8m0_by_quad(uint32_t bytes) {
  const U32 order = U32{0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3} << 24 | 0x808080;
  const I32 bits = I32(U32(_mm512_shuffle_epi8(__m512i(splat(bytes)), __m512i(order))) >> 1);
  // Byte 0 becomes 2^-127, and byte 255 infinity, which the last step makes NaN.
  const I32 least = I32(splat(0x00400000u));
  const F32 scale = F32(bits > least ? bits : least);
  return mul_add(scale, F32{}, scale);
}

LANEWISE_INLINE I32 dot_bytes(const uint32_t* shared, const U32 (&own)[8]) {
  __m512i sums = _mm512_setzero_si512();
  LANEWISE_UNROLL
  for (int i = 0; i < 8; ++i) {
    sums = _mm512_add_epi16(sums, _mm512_maddubs_epi16(__m512i(splat(shared[i])), __m512i(own[i])));
  }
  return I32(_mm512_madd_epi16(sums, _mm512_set1_epi16(1)));
}

// The bf16 dot product: each 32-bit word holds two values, and sums are f32. It takes subnormals as zero. Use
// it only if has_fast_pair_dot(). It is inline assembly because enabling AVX512_BF16 would let the compiler
// use it anywhere.
struct PairDot {
  static constexpr int kValues = 2;

  LANEWISE_INLINE static F32 add(U32 a, U32 b, F32 sums) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
  }

  // Packs two floats that are exact bf16 values into each word.
  LANEWISE_INLINE static U32 join(F32 low, F32 high) { return U32(low) >> 16 | U32(high); }

  // Word j of the result joins the values of codes j and j + 16, out of 32 that are stored low nibble first.
  LANEWISE_INLINE static U32 load_nibbles(const uint16_t (&values)[16], const uint8_t* codes) {
    const U32 order = U32{0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5, 6, 6, 7, 7} * 0x00010001 + 0x00080000;
    const U32 shifts = U32{0, 4, 0, 4, 0, 4, 0, 4, 0, 4, 0, 4, 0, 4, 0, 4};
    const __m512i quads = _mm512_maskz_broadcast_i32x4(kAllLanes, load<__m128i>(codes));
    const U32 nibbles = U32(_mm512_shuffle_epi8(quads, __m512i(order))) >> shifts;
    return U32(_mm512_permutexvar_epi16(__m512i(nibbles),
                                        _mm512_maskz_broadcast_i32x8(kAllLanes, load<__m256i>(values))));
  }

  // Rounds to nearest. Neither may be a NaN whose payload would carry into its sign.
  LANEWISE_INLINE static U32 round_and_join(F32 low, F32 high) {
    return (U32(low) + 0x8000) >> 16 | ((U32(high) + 0x8000) & 0xFFFF0000);
  }
};
