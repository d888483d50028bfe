// Tables for the look-up primitives: the values of 16 four-bit codes, and of E8M0 bytes.
#pragma once

#include <cstdint>
#include <limits>

namespace lanewise::cpu {

// What 16 codes stand for, as bf16 bits.
struct NibbleTable {
  uint16_t values[16];
  uint8_t low_bytes[16], high_bytes[16];
};

constexpr NibbleTable nibble_table(const uint16_t (&values)[16]) {
  NibbleTable table{};
  for (int i = 0; i < 16; ++i) {
    table.values[i] = values[i];
    table.low_bytes[i] = static_cast<uint8_t>(values[i]);
    table.high_bytes[i] = static_cast<uint8_t>(values[i] >> 8);
  }
  return table;
}

// The value of each E8M0 byte: 2^(byte - 127), and NaN for 255.
struct E8m0Table {
  float values[256] = {};

  constexpr E8m0Table() {
    double power = 0x1p-127;
    for (int byte = 0; byte < 255; ++byte, power *= 2) values[byte] = static_cast<float>(power);
    values[255] = std::numeric_limits<float>::quiet_NaN();
  }
};

inline constexpr E8m0Table kE8m0Values;

}  // namespace lanewise::cpu
