// Attention on eight-bit inputs: its params, and the rounding that every backend shares.
#pragma once

#include <cmath>

#include "attention/params.h"

namespace lanewise {

// `attention` is dense, with at least one key, and may be causal. It has no other mask, and no sinks or lse.
struct EightBitParams {
  AttentionParams attention;
  // q, k and v hold e4m3 bytes, in rows that start on 8-byte boundaries, and the dtype is out's alone.
  // Otherwise each row of q, and each block of k less the mean key, is rounded to int8.
  bool is_e4m3;
  bool rounds_values;  // To e4m3, with a scale for each channel of each head.
};

inline constexpr int kInt8BlockKeys = 32;

// What a backend does to one of q, k and v.
enum class Rounding { kNone, kInt8Rows, kInt8Blocks, kE4m3Channels };

// A key less the mean key can be twice the largest f16, so a copy holds half of it.
LANEWISE_INLINE float copied_share(Rounding rounding) {
  return rounding == Rounding::kInt8Blocks ? 0.5f : 1.0f;
}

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

// For a backend with no eight-bit products. write(from, to, tokens, heads, rounding) makes a contiguous copy
// of an input in the output's dtype, and ordinary attention runs on the copies. It reads e4m3 keys and values
// in place.
template <class Context, class Write>
Status attend_to_copies(const EightBitParams& params, const Context& context, Write write) {
  AttentionParams copies = params.attention;
  const auto replace = [&](HeadRows& rows, int tokens, int heads, Rounding rounding) {
    const int64_t token_stride = int64_t{heads} * copies.head_size, batch_stride = tokens * token_stride;
    const HeadRows from = rows;
    rows = {context.scratch.template allocate<char>(copies.batch * batch_stride * size_of(copies.dtype)),
            batch_stride, token_stride, copies.head_size};
    return write(from, rows, tokens, heads, rounding);
  };
  if (params.is_e4m3) {
    LANEWISE_TRY(replace(copies.q, copies.queries, copies.query_heads, Rounding::kNone));
    copies.kv_format = KvFormat::kE4m3;
    return attention_forward(copies, context);
  }
  LANEWISE_TRY(replace(copies.q, copies.queries, copies.query_heads, Rounding::kInt8Rows));
  LANEWISE_TRY(replace(copies.k, copies.keys, copies.kv_heads, Rounding::kInt8Blocks));
  if (params.rounds_values)
    LANEWISE_TRY(replace(copies.v, copies.keys, copies.kv_heads, Rounding::kE4m3Channels));
  copies.scale /= copied_share(Rounding::kInt8Blocks);
  return attention_forward(copies, context);
}

}  // namespace lanewise
