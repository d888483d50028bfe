// Vectorized passes over a row of floats, for code that is compiled only once. No alignment is needed.
#pragma once

#include "arch/context.h"

namespace lanewise::cpu {

LANEWISE_INLINE const void* element_at(const void* data, DType dtype, int64_t index) {
  return static_cast<const char*>(data) + index * size_of(dtype);
}

LANEWISE_INLINE void* element_at(void* data, DType dtype, int64_t index) {
  return static_cast<char*>(data) + index * size_of(dtype);
}

LANEWISE_INLINE Floats operator+(Floats floats, int64_t offset) {
  return {element_at(floats.data, floats.dtype, offset), floats.dtype};
}

void widen_row(Isa isa, Floats from, int count, float* to);

// Rounds to nearest, ties to even.
void narrow_row(Isa isa, const float* from, int count, DType dtype, void* to);

// sums += factor * terms.
void add_row(Isa isa, Floats terms, float factor, int count, float* sums);

inline float value_at(Floats floats, int64_t index) {
  float value;
  widen_row(Isa::kScalar, floats + index, 1, &value);
  return value;
}

}  // namespace lanewise::cpu
