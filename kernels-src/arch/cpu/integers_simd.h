// AVX2's integer products, and the shuffles that feed them.
#if defined(LANEWISE_COMPILING_AVX2)

using Sums16 = uint16_t __attribute__((vector_size(4 * kLanes)));  // Signed, but they may wrap on the way.

// Adds the products of each two unsigned and signed bytes. The two alone must fit in 16 bits.
LANEWISE_INLINE Sums16 add_byte_products(U32 unsigned_bytes, U32 signed_bytes, Sums16 sums) {
  sums += Sums16(_mm256_maddubs_epi16(__m256i(unsigned_bytes), __m256i(signed_bytes)));
  asm("" : "+x"(sums));  // Keeps GCC from doing all the multiplies first, and spilling their results.
  return sums;
}

// Each lane's two sums, added and times `factor`.
LANEWISE_INLINE I32 add_pairs(Sums16 sums, int16_t factor) {
  return I32(_mm256_madd_epi16(__m256i(sums), _mm256_set1_epi16(factor)));
}

LANEWISE_INLINE F32 pick_lanes(F32 x, U32 lanes) { return _mm256_permutevar8x32_ps(x, __m256i(lanes)); }

// The order of rows across the lanes that the cheapest transpose gives.
inline constexpr int kTransposedOrder[kLanes] = {0, 2, 4, 6, 1, 3, 5, 7};

// From kLanes contiguous rows of kWords words, columns[i] gets word i of each.
template <int kWords>
LANEWISE_INLINE void load_transposed(const void* rows, U32* columns) {
  const auto vector = [rows](int i) { return static_cast<const char*>(rows) + i * sizeof(U32); };
  if constexpr (kWords == 1) {
    columns[0] = U32(_mm256_permutevar8x32_epi32(load<__m256i>(rows), load<__m256i>(kTransposedOrder)));
  } else if constexpr (kWords == 2) {
    const F32 a = F32(_mm256_permute4x64_epi64(load<__m256i>(rows), 0xD8));
    const F32 b = F32(_mm256_permute4x64_epi64(load<__m256i>(vector(1)), 0xD8));
    columns[0] = U32(_mm256_shuffle_ps(a, b, 0x88));
    columns[1] = U32(_mm256_shuffle_ps(a, b, 0xDD));
  } else if constexpr (kWords == 4) {
    __m256i pairs[4];
    LANEWISE_UNROLL
    for (int i = 0; i < 2; ++i) {
      __m256i a = load<__m256i>(vector(2 * i)), b = load<__m256i>(vector(2 * i + 1));
      asm("" : "+x"(a), "+x"(b));  // Without this, GCC loads them twice.
      pairs[i] = _mm256_unpacklo_epi32(a, b), pairs[i + 2] = _mm256_unpackhi_epi32(a, b);
    }
    LANEWISE_UNROLL
    for (int i = 0; i < 4; i += 2) {
      columns[i] = U32(_mm256_unpacklo_epi64(pairs[i], pairs[i + 1]));
      columns[i + 1] = U32(_mm256_unpackhi_epi64(pairs[i], pairs[i + 1]));
    }
  }
}

#endif
