// The kinds of codes that the planar formats are built on. Each has:
//
//   kLowWords, kHighWords  A unit's words in each plane, which is also the plane's bits for each weight.
//   kCentre                The middle of its bytes' range.
//   kHasOffset             Whether a format may have an offset, or another zero than kCentre.
//   kScales                2 if a unit's halves may differ in scale. Not with an offset.
//   unpack(unit)           The bytes that Factors turn into weights.
#pragma once

#include "formats/planes.h"

namespace lanewise::planar {

inline constexpr uint32_t kEachByte = 0x01010101u;

// Word i of the bytes has its field in word i % W of a plane of W bits, at bit i / W * W of each byte. So a
// shift and a mask give four weights, and four bits are in GGUF's own order.
template <int kLow, int kHigh, int kScaleCount>
struct IntCodes {
  static constexpr int kLowWords = kLow, kHighWords = kHigh, kScales = kScaleCount;
  static constexpr int kCentre = 1 << (kLow + kHigh - 1);
  static constexpr bool kHasOffset = kScales == 1, kHasTable = false;

  LANEWISE_INLINE static UnitBytes unpack(const Unit& unit) {
    UnitBytes bytes;
    for (int i = 0; i < 8; ++i) {
      bytes.words[i] = unit.low[i % kLow] >> i / kLow * kLow & kLowMask;
      if constexpr (kHigh > 0) {
        const int right = i / kHigh * kHigh - kLow;
        const uint32_t high = unit.high[i % kHigh];
        bytes.words[i] |= (right < 0 ? high << -right : high >> right) & kHighMask << kLow;
      }
    }
    return bytes;
  }

  LANEWISE_INLINE static Unit pack(const UnitBytes& bytes, uint32_t word, uint32_t half) {
    Unit unit{{}, {}, word, half};
    for (int i = 0; i < 8; ++i) {
      unit.low[i % kLow] |= (bytes.words[i] & kLowMask) << i / kLow * kLow;
      if constexpr (kHigh > 0)
        unit.high[i % kHigh] |= (bytes.words[i] >> kLow & kHighMask) << i / kHigh * kHigh;
    }
    return unit;
  }

 private:
  static constexpr uint32_t kLowMask = kEachByte * ((1 << kLow) - 1),
                            kHighMask = kEachByte * ((1 << kHigh) - 1);
};

struct Int3 : IntCodes<2, 1, 2> {};
struct Int4 : IntCodes<4, 0, 1> {};
struct Int5 : IntCodes<4, 1, 1> {};
struct Int6 : IntCodes<4, 2, 2> {};

// The low plane has a unit's first 16 bytes, and the high plane its last 16.
struct Int8 {
  static constexpr int kLowWords = 4, kHighWords = 4, kScales = 1, kCentre = 128;
  static constexpr bool kHasOffset = false, kHasTable = false;

  LANEWISE_INLINE static UnitBytes unpack(const Unit& unit) {
    UnitBytes bytes;
    for (int i = 0; i < 4; ++i) bytes.words[i] = unit.low[i], bytes.words[i + 4] = unit.high[i];
    return bytes;
  }

  LANEWISE_INLINE static Unit pack(const UnitBytes& bytes, uint32_t word, uint32_t half) {
    Unit unit{{}, {}, word, half};
    for (int i = 0; i < 4; ++i) unit.low[i] = bytes.words[i], unit.high[i] = bytes.words[i + 4];
    return unit;
  }
};

// Four-bit codes that look up 16 bytes, each a value plus 128. A unit's byte j holds weights j and j + 16, or
// 2j and 2j + 1 if kIsInterleaved.
template <uint64_t kFirst, uint64_t kSecond, bool kInterleaves, int kScaleCount>
struct TableCodes {
  static constexpr int kLowWords = 4, kHighWords = 0, kScales = kScaleCount, kCentre = 128;
  static constexpr bool kHasOffset = false, kHasTable = true, kIsInterleaved = kInterleaves;
  static constexpr uint64_t kFirstEight = kFirst, kLastEight = kSecond;

  LANEWISE_INLINE static constexpr uint32_t entry(uint32_t code) {
    return (code < 8 ? kFirst : kSecond) >> code % 8 * 8 & 0xFF;
  }

  LANEWISE_INLINE static UnitBytes unpack(const Unit& unit) {
    UnitBytes bytes{};
    for (int i = 0; i < kUnitWeights; ++i) {
      const int nibble = kIsInterleaved ? i : i % 16 * 2 + i / 16;
      bytes.words[i / 4] |= entry(unit.low[nibble / 8] >> nibble % 8 * 4 & 15) << i % 4 * 8;
    }
    return bytes;
  }
};

template <int... kValues>
inline constexpr uint64_t kEntries = [] {
  uint64_t entries = 0, shift = 0;
  ((entries |= uint64_t{kValues + 128} << shift, shift += 8), ...);
  return entries;
}();

struct Iq4 : TableCodes<kEntries<-127, -104, -83, -65, -49, -35, -22, -10>,
                        kEntries<1, 13, 25, 38, 53, 69, 89, 113>, false, 1> {};

// Twice the E2M1 values, in the order in which checkpoints store them.
struct E2m1
    : TableCodes<kEntries<0, 1, 2, 3, 4, 6, 8, 12>, kEntries<0, -1, -2, -3, -4, -6, -8, -12>, true, 2> {};

}  // namespace lanewise::planar
