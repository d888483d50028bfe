// Primitives on vectors of bytes. A quad is four lanes, or 16 bytes.
//
//   look_up_bytes(table, indices)  table[byte] for each byte, which must be below 16.
//   top_byte(x, i)                 Byte i of each lane, moved to its top, over zeros.
//   spread_words<kWords>(from)     Reads kWords words for each quad, and repeats them to fill it.

using U8 = uint8_t __attribute__((vector_size(4 * kLanes)));

#if defined(LANEWISE_COMPILING_AVX512)

// An index with its top bit set gives zero.
LANEWISE_INLINE U32 shuffle_quads(U32 bytes, U32 indices) {
  return U32(_mm512_shuffle_epi8(__m512i(bytes), __m512i(indices)));
}

LANEWISE_INLINE U32 repeat_quad(const void* from) {
  return U32(_mm512_maskz_broadcast_i32x4(kAllLanes, load<__m128i>(from)));
}

template <int kWords>
LANEWISE_INLINE U32 spread_words(const void* from) {
  const __m512i words =
      kWords == 1 ? _mm512_castsi128_si512(load<__m128i>(from)) : _mm512_castsi256_si512(load<__m256i>(from));
  const U32 order = lane_numbers() / 4 * kWords + lane_numbers() % kWords;
  return U32(_mm512_maskz_permutexvar_epi32(kAllLanes, __m512i(order), words));
}

// For PairDot: table[index] for each 16 bits, of which only the low five or six count.
template <int kSize>
LANEWISE_INLINE U32 look_up_pairs(const uint16_t (&table)[kSize], U32 indices) {
  if constexpr (kSize == 32) return U32(_mm512_permutexvar_epi16(__m512i(indices), load<__m512i>(table)));
  return U32(
      _mm512_permutex2var_epi16(load<__m512i>(table), __m512i(indices), load<__m512i>(table + kSize - 32)));
}

// PairDot::join for any floats. It rounds to nearest, ties to even, and needs has_fast_pair_dot().
LANEWISE_INLINE U32 round_to_pairs(F32 low, F32 high) {
  __m512i both;
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(both) : "v"(low), "v"(high));
  return U32(_mm512_permutexvar_epi16(__m512i(lane_numbers() * 0x00010001 + 0x00100000), both));
}

#elif defined(LANEWISE_COMPILING_AVX2)

LANEWISE_INLINE U32 shuffle_quads(U32 bytes, U32 indices) {
  return U32(_mm256_shuffle_epi8(__m256i(bytes), __m256i(indices)));
}

LANEWISE_INLINE U32 repeat_quad(const void* from) {
  return U32(_mm256_broadcastsi128_si256(load<__m128i>(from)));
}

template <int kWords>
LANEWISE_INLINE U32 spread_words(const void* from) {
  const char* second = static_cast<const char*>(from) + 4 * kWords;
  if constexpr (kWords == 1)
    return U32(_mm256_blend_ps(_mm256_set1_ps(load<float>(from)), _mm256_set1_ps(load<float>(second)), 0xF0));
  return U32(_mm256_blend_pd(_mm256_set1_pd(load<double>(from)), _mm256_set1_pd(load<double>(second)), 0xC));
}

#else

LANEWISE_INLINE U32 shuffle_quads(U32 bytes, U32 indices) {
#if defined(LANEWISE_COMPILING_NEON)
  return U32(vqtbl1q_u8(uint8x16_t(bytes), uint8x16_t(indices)));
#else
  U8 result{};
  for (int i = 0; i < 16; ++i) result[i] = U8(indices)[i] < 16 ? U8(bytes)[U8(indices)[i]] : 0;
  return U32(result);
#endif
}

LANEWISE_INLINE U32 repeat_quad(const void* from) { return load<U32>(from); }

template <int kWords>
LANEWISE_INLINE U32 spread_words(const void* from) {
  using U64 = uint64_t __attribute__((vector_size(16)));
  if constexpr (kWords == 1) return splat(load<uint32_t>(from));
  return U32(U64{} + load<uint64_t>(from));
}

#endif

#if !defined(LANEWISE_COMPILING_AVX512)
// For templates over PairDot to name.
template <int kSize>
U32 look_up_pairs(const uint16_t (&table)[kSize], U32 indices);
U32 round_to_pairs(F32 low, F32 high);
#endif

LANEWISE_INLINE U32 look_up_bytes(const uint8_t (&table)[16], U32 indices) {
  return shuffle_quads(repeat_quad(table), indices);
}

LANEWISE_INLINE U32 top_byte(U32 x, int i) {
#if defined(LANEWISE_COMPILING_AVX2) || defined(LANEWISE_COMPILING_AVX512) || defined(LANEWISE_COMPILING_NEON)
  if (i == 1 || i == 2) return shuffle_quads(x, (lane_numbers() % 4 * 4 + i) << 24 | 0x808080);
#endif
  return i == 0 ? x << 24 : x << (24 - 8 * i) & 0xFF000000;
}

// In each quad, half kHalf of a[0], b[0], a[1], b[1], ...
template <int kHalf, int... kByte>
LANEWISE_INLINE U32 interleave_bytes(U32 a, U32 b, std::integer_sequence<int, kByte...>) {
  constexpr auto from = [](int i) { return i / 16 * 16 + kHalf * 8 + i % 16 / 2 + i % 2 * 4 * kLanes; };
#if defined(__clang__)
  return U32(__builtin_shufflevector(U8(a), U8(b), from(kByte)...));
#else
  return U32(__builtin_shuffle(U8(a), U8(b), U8{from(kByte)...}));
#endif
}

using EachByte = std::make_integer_sequence<int, 4 * kLanes>;
