// GGUF's Q5_K: 16 bytes of scales and minimums, 256 fifth bits, then 256 nibbles.
#pragma once

#include "formats/gguf.h"

namespace lanewise::planar {

struct Q5_K : SubscalesAndMinimums<Int5> {
  static constexpr const char* kName = "q5_k";
  static constexpr GgufType kGguf = {13, 8, 176};

  LANEWISE_INLINE static Unit read_gguf(const uint8_t* block, int i) {
    UnitBytes bytes{};
    add_fields<4>(bytes, block + 48 + i / 2 * 32, i % 2 * 4, 0);
    add_fields<1>(bytes, block + 16, i, 4);
    return with_scales(bytes, block, i);
  }
};

}  // namespace lanewise::planar
