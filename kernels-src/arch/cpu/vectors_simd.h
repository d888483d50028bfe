// What every kernel does with vectors, built from the primitives: convert, rearrange and reduce.

using EachLane = std::make_integer_sequence<int, kLanes>;

template <int... kLane>
LANEWISE_INLINE U32 lane_numbers(std::integer_sequence<int, kLane...>) {
  return U32{kLane...};
}

LANEWISE_INLINE U32 lane_numbers() { return lane_numbers(EachLane{}); }
LANEWISE_INLINE F32 to_float(I32 x) { return __builtin_convertvector(x, F32); }
LANEWISE_INLINE I32 truncated(F32 x) { return __builtin_convertvector(x, I32); }
LANEWISE_INLINE F32 magnitude_of(F32 x) { return F32(U32(x) & 0x7FFFFFFF); }
LANEWISE_INLINE F32 with_sign_of(F32 x, F32 magnitude) { return F32(U32(magnitude) | (U32(x) & 0x80000000)); }

// Gives b if either is NaN.
template <class Vector>
LANEWISE_INLINE Vector larger(Vector a, Vector b) {
  return a > b ? a : b;
}

LANEWISE_INLINE U16 to_bf16(F32 x) {
  const U32 bits = U32(x);
  return narrow((x == x ? bits + 0x7FFF + (bits >> 16 & 1) : bits | 0x00400000) >> 16);
}

// Fills `size` bytes with the first `bytes` of `from`, and then zeros.
LANEWISE_INLINE void copy_padded(const void* from, int bytes, void* to, int size) {
  constexpr int kSize = sizeof(U32);
  if (kHasMasks && size % kSize == 0) {
    for (int i = 0; i < size; i += kSize) {
      store(static_cast<char*>(to) + i,
            load_first(static_cast<const char*>(from) + i, clamped(bytes - i, 0, kSize)));
    }
  } else {
    std::memcpy(std::memset(to, 0, size), from, bytes);
  }
}

// Elements [at, at + kLanes) of an array.
LANEWISE_INLINE F32 load_floats(DType dtype, const void* data, int64_t at) {
  if (dtype == DType::kF32) return load(static_cast<const char*>(data) + 4 * at);
  const U16 bits = load<U16>(static_cast<const char*>(data) + 2 * at);
  return dtype == DType::kBF16 ? F32(widen(bits) << 16) : from_f16(bits);
}

// The same for an array that stops at `end`. Lanes past it are zero, and touch no memory.
LANEWISE_INLINE F32 load_floats(DType dtype, const void* data, int64_t at, int64_t end) {
  if (__builtin_expect(at + kLanes <= end, 1)) return load_floats(dtype, data, at);
  if (at >= end) return F32{};
  const U32 raw = load_first(static_cast<const char*>(data) + at * size_of(dtype),
                             static_cast<int>(end - at) * size_of(dtype));
  return load_floats(dtype, &raw, 0);
}

// Rounds to nearest, ties to even.
LANEWISE_INLINE void store_floats(DType dtype, void* data, int64_t at, F32 x) {
  if (dtype == DType::kF32) return store(static_cast<char*>(data) + 4 * at, x);
  store(static_cast<char*>(data) + 2 * at, dtype == DType::kBF16 ? to_bf16(x) : to_f16(x));
}

LANEWISE_INLINE void store_floats(DType dtype, void* data, int64_t at, int64_t end, F32 x) {
  if (__builtin_expect(at + kLanes <= end, 1)) return store_floats(dtype, data, at, x);
  U32 raw{};
  store_floats(dtype, &raw, 0, x);
  store_first(static_cast<char*>(data) + at * size_of(dtype), static_cast<int>(end - at) * size_of(dtype),
              raw);
}

// Picks lanes by index from the concatenation of a and b.
template <int... kIndex, class Vector>
LANEWISE_INLINE Vector shuffle(Vector a, Vector b) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, kIndex...);
#else
  return __builtin_shuffle(a, b, I32{kIndex...});
#endif
}

// Every second lane of a and then of b, from lane kFirst.
template <int kFirst, class Vector, int... kLane>
LANEWISE_INLINE Vector alternate(Vector a, Vector b, std::integer_sequence<int, kLane...>) {
  return shuffle<(2 * kLane + kFirst)...>(a, b);
}

// Half kHalf of a[0], b[0], a[1], b[1], ...
template <int kHalf, int... kLane>
LANEWISE_INLINE F32 interleave(F32 a, F32 b, std::integer_sequence<int, kLane...>) {
  return shuffle<(kHalf * kLanes / 2 + kLane / 2 + kLane % 2 * kLanes)...>(a, b);
}

// Treats the vectors as one array, and reorders it by index modulo kWays: first elements 0, kWays, 2 kWays
// and so on, then 1, kWays + 1 and so on.
template <int kWays, class Vector, int kCount>
LANEWISE_INLINE void deinterleave(Vector (&vectors)[kCount]) {
  if constexpr (kWays > 1) {
    Vector split[kCount];
    LANEWISE_UNROLL
    for (int i = 0; i < kCount / 2; ++i) {
      split[i] = alternate<0>(vectors[2 * i], vectors[2 * i + 1], EachLane{});
      split[i + kCount / 2] = alternate<1>(vectors[2 * i], vectors[2 * i + 1], EachLane{});
    }
    LANEWISE_UNROLL
    for (int i = 0; i < kCount; ++i) vectors[i] = split[i];
    deinterleave<kWays / 2>(vectors);
  }
}

template <class Vector>
LANEWISE_INLINE void transpose(Vector (&square)[kLanes]) {
  deinterleave<kLanes>(square);
}

// Lane i of the result is the sum of the lanes of vectors[i].
template <int kCount = kLanes>
LANEWISE_INLINE F32 sum_each(const F32* vectors) {
  if constexpr (kCount == 1) {
    return vectors[0];
  } else {
    const F32 a = sum_each<kCount / 2>(vectors), b = sum_each<kCount / 2>(vectors + kCount / 2);
    return alternate<0>(a, b, EachLane{}) + alternate<1>(a, b, EachLane{});
  }
}

template <int kDistance, class Vector, int... kLane>
LANEWISE_INLINE Vector swap_lanes(Vector x, std::integer_sequence<int, kLane...>) {
  return shuffle<(kLane ^ kDistance)...>(x, x);
}

template <int kDistance = kLanes / 2>
LANEWISE_INLINE float sum_of_lanes(F32 x) {
  if constexpr (kDistance == 0) {
    return x[0];
  } else {
    return sum_of_lanes<kDistance / 2>(x + swap_lanes<kDistance>(x, EachLane{}));
  }
}

template <int kDistance = kLanes / 2>
LANEWISE_INLINE uint32_t union_of_lanes(U32 x) {
  if constexpr (kDistance == 0) {
    return x[0];
  } else {
    return union_of_lanes<kDistance / 2>(x | swap_lanes<kDistance>(x, EachLane{}));
  }
}

template <int kDistance = kLanes / 2, class Vector>
LANEWISE_INLINE auto largest_lane(Vector x) {
  if constexpr (kDistance == 0) {
    return +x[0];
  } else {
    return largest_lane<kDistance / 2>(larger(x, swap_lanes<kDistance>(x, EachLane{})));
  }
}
