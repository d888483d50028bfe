// Vectors of kLanes lanes, with the compiler's own operators. A cast between two of them keeps the bits.

using F32 = float __attribute__((vector_size(4 * kLanes)));
using I32 = int32_t __attribute__((vector_size(4 * kLanes)));
using U32 = uint32_t __attribute__((vector_size(4 * kLanes)));
using U16 = uint16_t __attribute__((vector_size(2 * kLanes)));

template <class Vector = F32>
LANEWISE_INLINE Vector load(const void* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class Vector>
LANEWISE_INLINE void store(void* to, Vector vector) {
  std::memcpy(to, &vector, sizeof vector);
}

// Stops the compiler from hoisting later loads, which would take registers from the sums.
LANEWISE_INLINE void keep_order() { asm volatile("" ::: "memory"); }

LANEWISE_INLINE F32 splat(float value) { return value - F32{}; }
LANEWISE_INLINE U32 splat(uint32_t value) { return value - U32{}; }
