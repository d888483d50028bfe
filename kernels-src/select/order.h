// The one order that top-k and the router select by: highest value first, then lowest index.
#pragma once

#include "arch/types.h"

namespace lanewise {

// Orders floats as unsigned integers: NaN is lowest, at 1, and -0 equals +0. 0 means "not eligible".
LANEWISE_INLINE uint32_t rank_of(float value) {
  const int32_t bits = bit_cast<int32_t>(value + 0.0f);
  return value != value ? 1 : bits ^ (bits >> 31 | 0x80000000u);
}

// A value and its index as one integer. The best has the lowest key, and no two of a row are equal.
using SortKey = uint64_t;

LANEWISE_INLINE SortKey sort_key(float value, uint32_t index) {
  return SortKey{~rank_of(value)} << 32 | index;
}

LANEWISE_INLINE uint32_t value_part(SortKey key) { return static_cast<uint32_t>(key >> 32); }
LANEWISE_INLINE uint32_t index_part(SortKey key) { return static_cast<uint32_t>(key); }

// Exact but for the sign of a zero and the payload of a NaN.
LANEWISE_INLINE float value_of(SortKey key) {
  const uint32_t bits = value_part(key);
  return bit_cast<float>(bits >> 31 ? bits : bits ^ 0x7FFFFFFFu);
}

}  // namespace lanewise
