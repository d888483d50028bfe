// Partial vectors, for instruction sets that cannot mask bytes.

// Touches only the first `bytes` bytes. The rest of the vector is zero.
template <class Vector>
LANEWISE_INLINE Vector load_first(const void* from, int bytes) {
  Vector vector{};
  std::memcpy(&vector, from, bytes);
  return vector;
}

template <class Vector>
LANEWISE_INLINE void store_first(void* to, int bytes, Vector vector) {
  std::memcpy(to, &vector, bytes);
}
