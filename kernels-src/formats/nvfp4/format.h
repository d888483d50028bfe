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
    // A CPU's compiler vectorizes only loops over the whole unit, with no branch.
    const auto in_first_half = [](int i) { return static_cast<uint32_t>((i - 16) >> 31); };
    uint32_t first = 0, second = 0;
    for (int i = 0; i < kUnitWeights; ++i) {
      first = greater(first, magnitude_bits(values[i]) & in_first_half(i));
      second = greater(second, magnitude_bits(values[i]) & ~in_first_half(i));
    }
    const auto byte_for = [&](uint32_t largest) {
      return rounded_bits<3, 7>(lesser(bit_cast<float>(largest) / 6.0f / factor, 448.0f));
    };
    unit.half = byte_for(first) | byte_for(second) << 8;
    const uint32_t scales[2] = {bit_cast<uint32_t>(small_scale(unit.half) * 256.0f * factor),
                                bit_cast<uint32_t>(small_scale(unit.half >> 8) * 256.0f * factor)};
    uint32_t codes[kUnitWeights];
    for (int i = 0; i < kUnitWeights; ++i) {
      const uint32_t scale = (scales[0] & in_first_half(i)) | (scales[1] & ~in_first_half(i));
      codes[i] = e2m1_code(values[i] / bit_cast<float>(scale)) & lesser(scale, 15u);  // No code under a 0.
    }
    for (int word = 0; word < 4; ++word) {
      for (int i = 0; i < 8; ++i) unit.low[word] |= codes[8 * word + i] << 4 * i;
    }
    return unit;
  }
};

}  // namespace lanewise::planar
