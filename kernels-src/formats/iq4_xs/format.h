// GGUF's IQ4_XS: an f16 factor, eight six-bit scales, then 256 nibbles that look up a table.
#pragma once

#include "formats/gguf.h"

namespace lanewise::planar {

// The half is the subscales of two units.
struct Iq4Xs : WithSubscales<Iq4, Iq4Xs> {
  static constexpr const char* kName = "iq4_xs";
  static constexpr int kHalfUnits = 2;
  static constexpr GgufType kGguf = {23, 8, 136};

  LANEWISE_INLINE static int subscale(const Unit& unit, int index, int) {
    return static_cast<int8_t>(unit.half >> (index & 1) * 8);
  }

  LANEWISE_INLINE static Unit read_gguf(const uint8_t* block, int i) {
    const auto scale = [&](int j) -> uint8_t {
      return ((block[4 + j / 2] >> j % 2 * 4 & 15) | (read_half(block + 2) >> 2 * j & 3) << 4) - 32;
    };
    return read_nibbles(block + 8 + 16 * i, read_half(block), scale(i & ~1) | scale(i | 1) << 8);
  }
};

}  // namespace lanewise::planar
