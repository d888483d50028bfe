// GGUF's Q4_K: 16 bytes of scales and minimums, then 256 nibbles.
#pragma once

#include "formats/gguf.h"

namespace lanewise::planar {

struct Q4_K : SubscalesAndMinimums<Int4> {
  static constexpr const char* kName = "q4_k";
  static constexpr GgufType kGguf = {12, 8, 144};

  LANEWISE_INLINE static Unit read_gguf(const uint8_t* block, int i) {
    UnitBytes bytes{};
    add_fields<4>(bytes, block + 16 + i / 2 * 32, i % 2 * 4, 0);
    return with_scales(bytes, block, i);
  }
};

}  // namespace lanewise::planar
