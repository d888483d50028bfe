// What several of GGUF's formats have in common.
#pragma once

#include "formats/codes.h"
#include "formats/floats.h"

namespace lanewise::planar {

// The field of kWidth bits at bit `shift` of each of 32 bytes, moved to bit `to`.
template <int kWidth>
LANEWISE_INLINE void add_fields(UnitBytes& bytes, const uint8_t* from, int shift, int to) {
  for (int i = 0; i < 8; ++i)
    bytes.words[i] |= (load_unaligned<uint32_t>(from + 4 * i) >> shift & kEachByte * ((1 << kWidth) - 1))
                      << to;
}

// 16 bytes that each pair weight j with j + 16, as our low plane does.
LANEWISE_INLINE Unit read_nibbles(const uint8_t* from, uint32_t word, uint32_t half) {
  Unit unit{{}, {}, word, half};
  __builtin_memcpy(unit.low, from, sizeof unit.low);
  return unit;
}

// The same, after a word whose bit j is the fifth bit of weight j.
LANEWISE_INLINE Unit read_five_bits(const uint8_t* from, uint32_t word, uint32_t half) {
  Unit unit = read_nibbles(from + 4, word, half);
  const uint32_t bits = load_unaligned<uint32_t>(from);
  for (int i = 0; i < 8; ++i) unit.high[0] |= ((bits >> 4 * i & 15) * 0x00204081u & kEachByte) << i;
  return unit;
}

LANEWISE_INLINE uint32_t read_half(const uint8_t* from) { return load_unaligned<uint16_t>(from); }

// An f16 scale for each unit.
template <class Kind>
struct Scaled : FormatDefaults {
  using Codes = Kind;
  static constexpr int kHalfUnits = 1;

  LANEWISE_INLINE static Factors factors(const Unit& unit, int) {
    return Factors::symmetric(Codes::kCentre, f16_value(unit.half), f16_value(unit.half));
  }
};

// An f16 scale and an f16 offset for each unit.
template <class Kind>
struct ScaledWithOffset : FormatDefaults {
  using Codes = Kind;
  static constexpr int kWordUnits = 1;
  static constexpr bool kHasOffset = true;

  LANEWISE_INLINE static Factors factors(const Unit& unit, int) {
    return {0.0f, {f16_value(unit.word), f16_value(unit.word)}, f16_value(unit.word >> 16)};
  }
};

// A block of eight units has a word, which starts with the f16 factor of their subscales.
template <class Kind, class Format>
struct WithSubscales : FormatDefaults {
  using Codes = Kind;
  static constexpr int kWordUnits = 8, kHalfUnits = 1;
  static constexpr bool kHasSubscales = true;

  LANEWISE_INLINE static float block_factor(const Unit& unit) { return f16_value(unit.word); }

  LANEWISE_INLINE static Factors factors(const Unit& unit, int index) {
    return Factors::symmetric(Codes::kCentre, block_factor(unit) * Format::subscale(unit, index, 0),
                              block_factor(unit) * Format::subscale(unit, index, 1));
  }
};

// The half is a subscale for each 16 weights.
template <class Kind>
struct SignedSubscales : WithSubscales<Kind, SignedSubscales<Kind>> {
  LANEWISE_INLINE static int subscale(const Unit& unit, int, int half) {
    return static_cast<int8_t>(unit.half >> 8 * half);
  }
};

// The half is a subscale and a minimum, and the word ends with the minimums' f16 factor.
template <class Codes>
struct SubscalesAndMinimums : WithSubscales<Codes, SubscalesAndMinimums<Codes>> {
  static constexpr bool kHasOffset = true;

  LANEWISE_INLINE static int subscale(const Unit& unit, int, int) { return unit.half & 0xFF; }

  LANEWISE_INLINE static Factors factors(const Unit& unit, int index) {
    const float scale = f16_value(unit.word) * subscale(unit, index, 0);
    return {0.0f, {scale, scale}, -f16_value(unit.word >> 16) * (unit.half >> 8)};
  }

  // A block starts with the word. Then 12 bytes hold six bits of each scale and minimum.
  LANEWISE_INLINE static Unit with_scales(const UnitBytes& bytes, const uint8_t* block, int i) {
    const uint8_t* column = block + 4 + i % 4;
    const uint32_t both = column[0] | column[4] << 8;
    const uint32_t half =
        i < 4 ? both & 0x3F3F : (both >> 2 & 0x3030) | (column[8] & 15) | column[8] >> 4 << 8;
    return Codes::pack(bytes, load_unaligned<uint32_t>(block), half);
  }
};

}  // namespace lanewise::planar
