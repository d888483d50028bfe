// GGUF's Q5_1: an f16 scale and offset, 32 fifth bits, then 32 nibbles.
#pragma once

#include "formats/gguf.h"

namespace lanewise::planar {

struct Q5_1 : ScaledWithOffset<Int5> {
  static constexpr const char* kName = "q5_1";
  static constexpr GgufType kGguf = {7, 1, 24};

  LANEWISE_INLINE static Unit read_gguf(const uint8_t* block, int) {
    return read_five_bits(block + 4, load_unaligned<uint32_t>(block), 0);
  }
};

}  // namespace lanewise::planar
