// GGUF's Q6_K: 256 nibbles, 256 pairs of high bits, 16 int8 scales, then their f16 factor.
#pragma once

#include "formats/gguf.h"

namespace lanewise::planar {

struct Q6_K : SignedSubscales<Int6> {
  static constexpr const char* kName = "q6_k";
  static constexpr GgufType kGguf = {14, 8, 210};

  LANEWISE_INLINE static Unit read_gguf(const uint8_t* block, int i) {
    UnitBytes bytes{};
    add_fields<4>(bytes, block + i / 4 * 64 + i % 2 * 32, i % 4 / 2 * 4, 0);
    add_fields<2>(bytes, block + 128 + i / 4 * 32, i % 4 * 2, 4);
    return Int6::pack(bytes, read_half(block + 208), read_half(block + 192 + 2 * i));
  }
};

}  // namespace lanewise::planar
