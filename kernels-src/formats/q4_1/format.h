// GGUF's Q4_1: an f16 scale and offset, then 32 nibbles.
#pragma once

#include "formats/gguf.h"

namespace lanewise::planar {

struct Q4_1 : ScaledWithOffset<Int4> {
  static constexpr const char* kName = "q4_1";
  static constexpr GgufType kGguf = {3, 1, 20};

  LANEWISE_INLINE static Unit read_gguf(const uint8_t* block, int) {
    return read_nibbles(block + 4, load_unaligned<uint32_t>(block), 0);
  }
};

}  // namespace lanewise::planar
