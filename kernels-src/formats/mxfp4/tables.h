// The look-up tables of MXFP4's CPU decoder.
#pragma once

#include "arch/cpu/isa.h"
#include "arch/cpu/nibbles.h"
#include "formats/mxfp4/format.h"

namespace lanewise::cpu {

// 0, 0.5, 1, 1.5, 2, 3, 4, 6, and their negatives.
inline constexpr NibbleTable kMxfp4Values =
    nibble_table({0x0000, 0x3F00, 0x3F80, 0x3FC0, 0x4000, 0x4040, 0x4080, 0x40C0,  //
                  0x8000, 0xBF00, 0xBF80, 0xBFC0, 0xC000, 0xC040, 0xC080, 0xC0C0});

// Whether a scale is too large or too small to be multiplied into its weights, in f32 or in bf16.
constexpr bool is_extreme(uint8_t scale) { return (scale < 32) | (scale == 253) | (scale == 254); }

// For each scale byte that is not extreme: its value, and the bf16 bits of each code times that value.
struct FoldedScales {
  alignas(kCacheLineBytes) uint16_t weights[256][16] = {};
  float scales[256] = {};

  constexpr FoldedScales() {
    for (int scale = 0; scale < 256; ++scale) {
      if (is_extreme(static_cast<uint8_t>(scale))) continue;
      scales[scale] = kE8m0Values.values[scale];
      for (int code = 0; code < 16; ++code) {
        weights[scale][code] =
            static_cast<uint16_t>(code % 8 == 0 ? 0 : kMxfp4Values.values[code] + (scale - 127) * 0x80);
      }
    }
    for (uint16_t& weight : weights[mxfp4::kNanScale]) weight = 0x7FC0;
  }
};

inline constexpr FoldedScales kFoldedScales;

}  // namespace lanewise::cpu
