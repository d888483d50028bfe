// MXFP4 as OCP Microscaling v1.0 defines it, one block at a time, shared by every backend.
#pragma once

#include "formats/floats.h"

namespace lanewise::mxfp4 {

inline constexpr int kBlockSize = 32;
inline constexpr int kBlockBytes = 16;
inline constexpr int kGgufBlockBytes = 17;
inline constexpr uint32_t kNanScale = 255;

// 2^(scale - 127). Byte 0 is an f32 subnormal, not zero, and byte 255 is NaN, not infinity.
LANEWISE_INLINE float scale_value(uint32_t scale) {
  return bit_cast<float>(scale << 23 | (scale == 0 || scale == kNanScale ? 0x00400000u : 0u));
}

// Codes 0 to 7 are 0, 0.5, 1, 1.5, 2, 3, 4 and 6; bit 3 is the sign.
LANEWISE_INLINE float code_value(uint32_t code) {
  const float magnitude = 0.5f * static_cast<float>(0xC8643210u >> 4 * (code & 7) & 15);
  return code & 8 ? -magnitude : magnitude;
}

// A block's scale byte, from its largest magnitude_bits. No code holds an infinity, so that too gives NaN.
LANEWISE_INLINE uint32_t scale_for(uint32_t largest) {
  const uint32_t exponent = largest >> 23;
  return exponent == 255 ? kNanScale : greater(exponent, 2u) - 2;
}

// Rounds to the nearest code, ties to even, and saturates at 6. A NaN block gets codes of 0.
LANEWISE_INLINE uint32_t code_for(float value, uint32_t scale) {
  return scale == kNanScale ? 0 : e2m1_code(value * scale_value(254 - scale));
}

LANEWISE_INLINE void block_to_gguf(const uint8_t* codes, uint8_t scale, uint8_t* raw) {
  raw[0] = scale;
  for (int j = 0; j < 8; ++j) {
    raw[1 + 2 * j] = static_cast<uint8_t>((codes[j] & 0x0F) | codes[j + 8] << 4);
    raw[2 + 2 * j] = static_cast<uint8_t>(codes[j] >> 4 | (codes[j + 8] & 0xF0));
  }
}

LANEWISE_INLINE void block_from_gguf(const uint8_t* raw, uint8_t* codes, uint8_t& scale) {
  scale = raw[0];
  for (int part = 0; part < 4; ++part) {
    // Squeezes the low nibbles of eight bytes together, or their high ones.
    uint64_t nibbles;
    __builtin_memcpy(&nibbles, raw + 1 + part % 2 * 8, sizeof nibbles);
    nibbles = nibbles >> part / 2 * 4 & 0x0F0F0F0F0F0F0F0F;
    nibbles = (nibbles | nibbles >> 4) & 0x00FF00FF00FF00FF;
    nibbles = (nibbles | nibbles >> 8) & 0x0000FFFF0000FFFF;
    const uint32_t word = static_cast<uint32_t>(nibbles | nibbles >> 16);
    __builtin_memcpy(codes + 4 * part, &word, sizeof word);
  }
}

}  // namespace lanewise::mxfp4
