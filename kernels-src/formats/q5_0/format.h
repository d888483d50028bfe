// GGUF's Q5_0: an f16 scale, 32 fifth bits, then 32 nibbles.
#pragma once

#include "formats/gguf.h"

namespace lanewise::planar {

struct Q5_0 : Scaled<Int5> {
  static constexpr const char* kName = "q5_0";
  static constexpr GgufType kGguf = {6, 1, 22};

  LANEWISE_INLINE static Unit read_gguf(const uint8_t* block, int) {
    return read_five_bits(block + 2, 0, read_half(block));
  }
};

}  // namespace lanewise::planar
