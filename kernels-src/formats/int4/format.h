// Four-bit integers in groups of 32 to 256, each with a scale and a zero point, as W4A16 checkpoints have
// them.
#pragma once

#include "formats/codes.h"
#include "formats/floats.h"

namespace lanewise::planar {

// A 16-bit scale is a half, and a word holds eight zero points. An f32 scale is a word, and a half holds
// four.
template <DType kScale>
struct Int4Groups : FormatDefaults {
  using Codes = Int4;
  static constexpr bool kIsWide = kScale == DType::kF32;
  static constexpr const char* kName = kIsWide                  ? "int4_f32"
                                       : kScale == DType::kBF16 ? "int4_bf16"
                                                                : "int4_f16";
  static constexpr int kWordUnits = kIsWide ? 1 : 8, kHalfUnits = kIsWide ? 4 : 1, kMaxGroupShift = 3;

  LANEWISE_INLINE static Factors factors(const Unit& unit, int group) {
    const uint32_t zeros = kIsWide ? unit.half >> (group & 3) * 4 : unit.word >> (group & 7) * 4;
    const float scale =
        kScale == DType::kF16 ? f16_value(unit.half) : bit_cast<float>(kIsWide ? unit.word : unit.half << 16);
    return Factors::symmetric(zeros & 15, scale, scale);
  }
};

}  // namespace lanewise::planar
