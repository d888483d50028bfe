// GGUF's Q3_K: 256 third bits, 256 pairs of low bits, 16 six-bit scales, then their f16 factor.
#pragma once

#include "formats/gguf.h"

namespace lanewise::planar {

struct Q3_K : SignedSubscales<Int3> {
  static constexpr const char* kName = "q3_k";
  static constexpr GgufType kGguf = {11, 8, 110};

  LANEWISE_INLINE static Unit read_gguf(const uint8_t* block, int i) {
    UnitBytes bytes{};
    add_fields<2>(bytes, block + 32 + i / 4 * 32, i % 4 * 2, 0);
    add_fields<1>(bytes, block, i, 2);
    const auto scale = [&](int j) -> uint8_t {
      return ((block[96 + j % 8] >> j / 8 * 4 & 15) | (block[104 + j % 4] >> j / 4 * 2 & 3) << 4) - 32;
    };
    return Int3::pack(bytes, read_half(block + 108), scale(2 * i) | scale(2 * i + 1) << 8);
  }
};

}  // namespace lanewise::planar
