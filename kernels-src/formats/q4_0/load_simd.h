// load_scaled_quads reads kLanes / 4 consecutive Q4_0 blocks, and separates their codes from their scales.

// Each quad (four lanes) holds one block's codes, and each of its lanes that block's f16 scale.
struct ScaledQuads {
  U32 codes;
  U16 scales;
};

#if defined(LANEWISE_COMPILING_AVX512)

LANEWISE_INLINE ScaledQuads load_scaled_quads(const uint8_t* from) {
  // Four blocks are 36 16-bit words, loaded as two overlapping vectors. Indices from 32 read the second
  // vector, so 60 to 63 are the last four words.
  const __m512i head = load<__m512i>(from), tail = load<__m512i>(from + 8);
  const U32 codes = U32{1, 3, 5, 7, 10, 12, 14, 16, 19, 21, 23, 25, 28, 30, 60, 62} * 0x00010001 + 0x00010000;
  const U32 scales = U32{0, 0, 9, 9, 18, 18, 27, 27} * 0x00010001;
  const __m512i spread = _mm512_permutexvar_epi16(__m512i(scales), head);
  return {U32(_mm512_permutex2var_epi16(head, __m512i(codes), tail)), load<U16>(&spread)};
}

#elif defined(LANEWISE_COMPILING_AVX2)

LANEWISE_INLINE ScaledQuads load_scaled_quads(const uint8_t* from) {
  const __m128i first = _mm_set1_epi16(load<int16_t>(from)),
                second = _mm_set1_epi16(load<int16_t>(from + 18));
  return {U32(_mm256_set_m128i(load<__m128i>(from + 20), load<__m128i>(from + 2))),
          U16(_mm_blend_epi32(first, second, 0b1100))};
}

#elif defined(LANEWISE_COMPILING_NEON)

LANEWISE_INLINE ScaledQuads load_scaled_quads(const uint8_t* from) {
  return {load<U32>(from + 2), U16(vdup_n_u16(load<uint16_t>(from)))};
}

#else

LANEWISE_INLINE ScaledQuads load_scaled_quads(const uint8_t* from) {
  return {load<U32>(from + 2), U16{} + load<uint16_t>(from)};
}

#endif
