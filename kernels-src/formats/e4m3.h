// e4m3, as torch's float8_e4m3fn: no infinity, and a NaN where all seven bits of the magnitude are set.
#pragma once

#include "formats/floats.h"

namespace lanewise {

// The nearest code, ties to even. It saturates at 448, and keeps a NaN.
LANEWISE_INLINE uint32_t e4m3_code(float value) {
  const bool is_nan = magnitude_bits(value) > 0x7F800000u;
  return (is_nan ? 0x7F : rounded_bits<3, 7>(lesser(fabsf(value), 448.0f))) |
         (bit_cast<uint32_t>(value) >> 24 & 0x80);
}

// Moved into the low bits of an f16's exponent, a code stands for this share of its value, subnormals too.
inline constexpr float kE4m3InF16 = 0x1p-8f;

// The low and the high bytes of four such f16s.
struct F16Bytes {
  uint32_t lows, highs;
};

LANEWISE_INLINE F16Bytes e4m3_in_f16(uint32_t codes) {
  constexpr uint32_t kTops = 0x80808080u;
  const auto with_tops = [](uint32_t tops, uint32_t rest) { return (tops & kTops) | (rest & ~kTops); };
  // Only a NaN carries into its top bit, which then fills the f16's exponent.
  const uint32_t magnitudes = with_tops((codes & ~kTops) + 0x01010101u, codes);
  return {codes << 7 & kTops, with_tops(codes, magnitudes >> 1)};
}

}  // namespace lanewise
