// The values of four-bit codes and their scales, in the form that the look-up primitives take.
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

// 0, 0.5, 1, 1.5, 2, 3, 4, 6, and their negatives.
inline constexpr NibbleTable kMxfp4Values =
    nibble_table({0x0000, 0x3F00, 0x3F80, 0x3FC0, 0x4000, 0x4040, 0x4080, 0x40C0,  //
                  0x8000, 0xBF00, 0xBF80, 0xBFC0, 0xC000, 0xC040, 0xC080, 0xC0C0});

// mxfp4::scale_value of each byte.
struct ScaleTable {
  float values[256] = {};

  constexpr ScaleTable() {
    double power = 0x1p-127;
    for (int byte = 0; byte < 255; ++byte, power *= 2) values[byte] = static_cast<float>(power);
    values[255] = std::numeric_limits<float>::quiet_NaN();
  }
};

inline constexpr ScaleTable kMxfp4Scales;

// -8 to 7.
inline constexpr NibbleTable kQ4Values =
    nibble_table({0xC100, 0xC0E0, 0xC0C0, 0xC0A0, 0xC080, 0xC040, 0xC000, 0xBF80,  //
                  0x0000, 0x3F80, 0x4000, 0x4040, 0x4080, 0x40A0, 0x40C0, 0x40E0});

}  // namespace lanewise::cpu
