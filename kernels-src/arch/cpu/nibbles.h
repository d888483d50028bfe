// The values of four-bit codes, in the form that the look-up primitives take.
#pragma once

#include <cstdint>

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

// 0, 0.5, 1, 1.5, 2, 3, 4, 6, and their negatives.
inline constexpr NibbleTable kMxfp4Values =
    nibble_table({0x0000, 0x3F00, 0x3F80, 0x3FC0, 0x4000, 0x4040, 0x4080, 0x40C0,  //
                  0x8000, 0xBF00, 0xBF80, 0xBFC0, 0xC000, 0xC040, 0xC080, 0xC0C0});

// -8 to 7.
inline constexpr NibbleTable kQ4Values =
    nibble_table({0xC100, 0xC0E0, 0xC0C0, 0xC0A0, 0xC080, 0xC040, 0xC000, 0xBF80,  //
                  0x0000, 0x3F80, 0x4000, 0x4040, 0x4080, 0x40A0, 0x40C0, 0x40E0});

}  // namespace lanewise::cpu
