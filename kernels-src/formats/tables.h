// What each kind of codes stands for, as the CPU's look-up tables.
#pragma once

#include "arch/cpu/nibbles.h"
#include "formats/codes.h"

namespace lanewise::planar {

template <class Codes>
inline constexpr int kCodeCount = 1 << (Codes::kLowWords + Codes::kHighWords);

// A code's byte, less the centre.
template <class Codes>
constexpr int code_value(int code) {
  if constexpr (Codes::kHasTable) code = Codes::entry(code);
  return code - Codes::kCentre;
}

// The largest magnitude of a code's value.
template <class Codes>
inline constexpr int kReach = [] {
  int reach = 0;
  for (int code = 0; code < kCodeCount<Codes>; ++code)
    reach = greater(reach, greater(code_value<Codes>(code), -code_value<Codes>(code)));
  return reach;
}();

template <class Codes>
inline constexpr bool kIsInterleaved = [] {
  if constexpr (Codes::kHasTable) return Codes::kIsInterleaved;
  return false;
}();

// The bf16 bits of value * 2^exponent, for a value of at most eight bits.
constexpr uint16_t bf16_bits(int value, int exponent = 0) {
  if (value == 0) return 0;
  int magnitude = greater(value, -value);
  for (; magnitude < 128; magnitude *= 2) --exponent;
  return static_cast<uint16_t>((value < 0) << 15 | (134 + exponent) << 7 | (magnitude - 128));
}

template <class Entry, int kSize>
struct Table {
  Entry entries[kSize] = {};
};

template <class Codes, int kSize, int kExponent>
inline constexpr auto kBf16Values = [] {
  Table<uint16_t, kSize> table;
  for (int code = 0; code < kCodeCount<Codes>; ++code)
    table.entries[code] = bf16_bits(code_value<Codes>(code), kExponent);
  return table;
}();

template <class Codes>
inline constexpr cpu::NibbleTable kNibbleValues = cpu::nibble_table(kBf16Values<Codes, 16, 0>.entries);

// The value of each four-bit code, plus kBias.
template <class Codes, int kBias>
inline constexpr auto kBiasedValues = [] {
  Table<uint8_t, 16> table;
  for (int code = 0; code < 16; ++code)
    table.entries[code] = static_cast<uint8_t>(code_value<Codes>(code) + kBias);
  return table;
}();

}  // namespace lanewise::planar
