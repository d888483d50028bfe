// Attention on eight-bit inputs: its params, and the rounding that the CPU and NVIDIA share.
#pragma once

#include <cmath>

#include "attention/params.h"

namespace lanewise {

// `attention` is dense, with at least one key, and may be causal. It has no other mask, and no sinks or lse.
struct EightBitParams {
  AttentionParams attention;
  // q, k and v hold e4m3 bytes, in rows that start on 8-byte boundaries, and the dtype is out's alone.
  // Otherwise each row of q, and each block of k less the mean key, may be rounded to int8.
  bool is_e4m3;
  bool rounds_values;  // To e4m3, with a scale for each channel of each head.
};

inline constexpr int kInt8BlockKeys = 32;

// Callers find the largest by magnitude_bits, so a NaN reaches the scale, and from there the result.
LANEWISE_INLINE float scale_for(uint32_t largest_bits, float largest_code) {
  return bit_cast<float>(greater(largest_bits, magnitude_bits(1e-30f))) / largest_code;
}

LANEWISE_INLINE float int8_scale(uint32_t largest_bits) { return scale_for(largest_bits, 127.0f); }
LANEWISE_INLINE float e4m3_scale(uint32_t largest_bits) { return scale_for(largest_bits, 448.0f); }

LANEWISE_INLINE float from_e4m3(uint32_t byte) {
  const uint32_t magnitude = byte & 0x7F;
  const uint32_t bits = magnitude == 0x7F ? 0x7FC00000u
                        : magnitude < 8   ? bit_cast<uint32_t>(static_cast<float>(magnitude) * 0x1p-9f)
                                          : (magnitude + (120 << 3)) << 20;
  return bit_cast<float>(bits | (byte & 0x80) << 24);
}

// To the nearest e4m3 value, ties to even. `value` must be within its range.
LANEWISE_INLINE float round_to_e4m3(float value) {
  // Adding 1.5 * 2^23 times the e4m3 spacing rounds to a multiple of that spacing. Subnormals are spaced as
  // the values at 2^-6 are.
  const uint32_t exponent = greater(bit_cast<uint32_t>(value) & 0x7F800000u, 121u << 23);
  const float rounder = bit_cast<float>(exponent + (20 << 23) + (1 << 22));
  return (value + rounder) - rounder;
}

Status eight_bit_attention(const EightBitParams& params, const cpu::Context& context);
Status eight_bit_attention(const EightBitParams& params, const gpu::Context& context);

}  // namespace lanewise
