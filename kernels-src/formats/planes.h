// The layout of every packed format but MXFP4. GGUF's blocks are too ill aligned for wide loads, so their
// bits are sorted into planes as they load. Users store this layout: see docs/storage.md before changing it.
//
// A unit is 32 weights of a row. A row of codes and a row of scales each hold two planes:
//
//     codes    | low bits of unit 0 | of unit 1 | ... | high bits of unit 0 | of unit 1 | ... | pad to 16 |
//     scales   | word 0 | word 1 | ...                | half 0 | half 1 | ...                 | pad to 4  |
//
// A format is a type, in formats/NAME/format.h:
//
//   kName, Codes                Its name, and one of the kinds in codes.h, which the kernels are compiled
//   for. kWordUnits, kHalfUnits      How many units share a 32-bit word, and a 16-bit half, or 0 if it has
//   none. factors(unit, index)        What the unit's word and half mean. `index` is its place in the row.
//   kGguf, read_gguf(block, i)  If GGUF has the format: unit i of one of its blocks.
//   quantize(values, largest)   If we make it: a unit, from 32 values and their matrix's largest magnitude.
#pragma once

#include "arch/types.h"

namespace lanewise::planar {

inline constexpr int kUnitWeights = 32;

struct Unit {
  uint32_t low[4], high[4];
  uint32_t word, half;
};

// A byte for each of a unit's weights, in order.
struct UnitBytes {
  uint32_t words[8];
};

// weight = (byte - zero) * scale + offset, with a scale for each 16 weights.
struct Factors {
  float zero, scales[2], offset;

  LANEWISE_INLINE static Factors symmetric(float zero, float first, float second) {
    return {zero, {first, second}, -0.0f};  // Adding -0 changes no value.
  }
};

struct GgufType {
  int id, block_units, block_bytes;
};

// What a format need not define.
struct FormatDefaults {
  static constexpr int kWordUnits = 0, kHalfUnits = 0;
  // Above 0, the user chooses a group of up to 2^kMaxGroupShift units. Groups then take the place of units in
  // kWordUnits, kHalfUnits and `index`.
  static constexpr int kMaxGroupShift = 0;
  static constexpr GgufType kGguf = {-1, 1, 0};
  static constexpr bool kCanQuantize = false;
  static constexpr bool kHasOffset = false;  // Whether Factors::offset may be other than 0.
  // Whether each scale is subscale(unit, index, half), an int8, times the block_factor(unit) of four or more
  // units.
  static constexpr bool kHasSubscales = false;
};

inline constexpr int kWholeRow = 1 << 20;  // More units than a row can have.

// Where the planes lie in rows of `units` units.
struct Layout {
  int format;  // Its place in list.h.
  int units, group_shift;
  int word_shift, half_shift;    // A unit's index, shifted right, is its word's and its half's. -1 for none.
  int high_start, halves_start;  // In bytes, as are the rows' lengths.
  int code_bytes, scale_bytes;

  template <class Format>
  static constexpr Layout of(int format, int units, int group_shift) {
    const auto shift = [&](int span) { return span == 0 ? -1 : __builtin_ctz(span) + group_shift; };
    const auto count = [&](int span) { return span == 0 ? 0 : ceil_div(units, span << group_shift); };
    const int low = 4 * Format::Codes::kLowWords * units, words = 4 * count(Format::kWordUnits);
    return {format,
            units,
            group_shift,
            shift(Format::kWordUnits),
            shift(Format::kHalfUnits),
            low,
            words,
            round_up(low + 4 * Format::Codes::kHighWords * units, 16),
            round_up(words + 2 * count(Format::kHalfUnits), 4)};
  }
};

template <class Value>
LANEWISE_INLINE Value load_unaligned(const uint8_t* from) {
  Value value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class Codes>
LANEWISE_INLINE Unit read_unit(const Layout& layout, const uint8_t* codes, const uint8_t* scales, int index) {
  Unit unit{};
  __builtin_memcpy(unit.low, codes + 4 * Codes::kLowWords * index, 4 * Codes::kLowWords);
  __builtin_memcpy(unit.high, codes + layout.high_start + 4 * Codes::kHighWords * index,
                   4 * Codes::kHighWords);
  if (layout.word_shift >= 0) unit.word = load_unaligned<uint32_t>(scales + 4 * (index >> layout.word_shift));
  if (layout.half_shift >= 0)
    unit.half = load_unaligned<uint16_t>(scales + layout.halves_start + 2 * (index >> layout.half_shift));
  return unit;
}

template <class Format>
LANEWISE_INLINE void read_weights(const Layout& layout, const uint8_t* codes, const uint8_t* scales,
                                  int index, float (&weights)[kUnitWeights]) {
  const Unit unit = read_unit<typename Format::Codes>(layout, codes, scales, index);
  const UnitBytes bytes = Format::Codes::unpack(unit);
  const Factors factors = Format::factors(unit, index >> layout.group_shift);
  for (int i = 0; i < kUnitWeights; ++i) {
    const float byte = static_cast<float>(bytes.words[i / 4] >> i % 4 * 8 & 0xFF);
    weights[i] = (byte - factors.zero) * factors.scales[i / 16] + factors.offset;
  }
}

// The rows must be 4-byte aligned. Of the units that share a word or a half, the first writes it.
template <class Codes>
LANEWISE_INLINE void write_unit(const Layout& layout, uint8_t* codes, uint8_t* scales, int index,
                                const Unit& unit) {
  const auto write = [&](uint8_t* plane, const uint32_t* words, int count) {
    for (int i = 0; i < count; ++i) reinterpret_cast<uint32_t*>(plane)[count * index + i] = words[i];
  };
  const auto is_first = [&](int shift) { return shift >= 0 && index % (1 << shift) == 0; };
  write(codes, unit.low, Codes::kLowWords);
  write(codes + layout.high_start, unit.high, Codes::kHighWords);
  if (is_first(layout.word_shift))
    reinterpret_cast<uint32_t*>(scales)[index >> layout.word_shift] = unit.word;
  if (is_first(layout.half_shift)) {
    reinterpret_cast<uint16_t*>(scales + layout.halves_start)[index >> layout.half_shift] =
        static_cast<uint16_t>(unit.half);
  }
}

}  // namespace lanewise::planar
