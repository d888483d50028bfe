// GGUF's Q8_0: an f16 scale, then 32 signed bytes.
#pragma once

#include "formats/gguf.h"

namespace lanewise::planar {

struct Q8_0 : Scaled<Int8> {
  static constexpr const char* kName = "q8_0";
  static constexpr GgufType kGguf = {8, 1, 34};
  static constexpr bool kCanQuantize = true;

  LANEWISE_INLINE static Unit read_gguf(const uint8_t* block, int) {
    UnitBytes bytes = load_unaligned<UnitBytes>(block + 2);
    for (uint32_t& word : bytes.words) word ^= 128 * kEachByte;
    return Int8::pack(bytes, 0, read_half(block));
  }

  // Gives llama.cpp's bytes. A unit that no f16 scale can cover becomes NaN.
  LANEWISE_INLINE static Unit quantize(const float (&values)[kUnitWeights], float) {
    uint32_t largest = 0;
    for (const float value : values) largest = greater(largest, magnitude_bits(value));
    const float scale = bit_cast<float>(largest) / 127.0f;
    const bool fits = scale < 65520.0f, has_codes = fits && scale > 0x1p-100f;
    const float inverse = 1.0f / scale;
    uint8_t codes[kUnitWeights];
    for (uint8_t& code : codes) code = 128;
    for (int i = 0; has_codes && i < kUnitWeights; ++i) {
      const int halves =
          static_cast<int>(values[i] * inverse * 2.0f);  // As roundf, which would not vectorize.
      codes[i] = static_cast<uint8_t>(128 + halves - halves / 2);
    }
    const UnitBytes bytes = load_unaligned<UnitBytes>(codes);
    return Int8::pack(bytes, 0, fits ? rounded_bits<10, 15>(scale) : 0x7E00);
  }
};

}  // namespace lanewise::planar
