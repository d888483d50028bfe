// Partial vectors, for instruction sets that cannot mask bytes.

inline constexpr bool kHasMasks = false;

// Touches only the first `bytes` bytes. The rest of the vector is zero.
LANEWISE_INLINE U32 load_first(const void* from, int bytes) {
  U32 vector{};
  std::memcpy(&vector, from, bytes);
  return vector;
}

LANEWISE_INLINE void store_first(void* to, int bytes, U32 vector) { std::memcpy(to, &vector, bytes); }
