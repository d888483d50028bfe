// NVFP4: E2M1 codes, an e4m3 scale for each 16, and an f32 factor. Each row has its own copy of the factor.
#pragma once

#include "formats/codes.h"
#include "formats/floats.h"

namespace lanewise::planar {

struct Nvfp4 : FormatDefaults {
  using Codes = E2m1;
  static constexpr const char* kName = "nvfp4";
  static constexpr int kWordUnits = kWholeRow, kHalfUnits = 1;
  static constexpr bool kCanQuantize = true;

  // The e4m3 in the low byte, times 2^-8. It is never NaN: a row that would have one has a NaN factor.
  LANEWISE_INLINE static float small_scale(uint32_t byte) {
    return f16_value(static_cast<int8_t>(byte) * 128 & 0xBF80);
  }

  LANEWISE_INLINE static Factors factors(const Unit& unit, int) {
    const float factor = bit_cast<float>(unit.word);
    // E2m1's table holds doubled values.
    return Factors::symmetric(E2m1::kCentre, small_scale(unit.half) * 128.0f * factor,
                              small_scale(unit.half >> 8) * 128.0f * factor);
  }

  // The factor makes the matrix's largest magnitude the largest code, 6, times the largest scale, 448. A
  // matrix with a NaN or an infinity becomes NaN.
  LANEWISE_INLINE static Unit quantize(const float (&values)[kUnitWeights], float matrix_largest) {
    if (magnitude_bits(matrix_largest) >= 0x7F800000u) return {{}, {}, 0x7FC00000u, 0};
    const float factor = greater(matrix_largest / (6.0f * 448.0f), 0x1p-116f);  // Keeps every scale normal.
    Unit unit{{}, {}, bit_cast<uint32_t>(factor), 0};
    for (int first = 0; first < kUnitWeights; first += 16) {
      uint32_t largest = 0;
      for (int i = first; i < first + 16; ++i) largest = greater(largest, magnitude_bits(values[i]));
      const uint32_t byte = rounded_bits<3, 7>(lesser(bit_cast<float>(largest) / 6.0f / factor, 448.0f));
      if (byte == 0) continue;
      unit.half |= byte << first / 2;
      const float scale = small_scale(byte) * 256.0f * factor;
      for (int i = first; i < first + 16; ++i) unit.low[i / 8] |= e2m1_code(values[i] / scale) << i % 8 * 4;
    }
    return unit;
  }
};

}  // namespace lanewise::planar
