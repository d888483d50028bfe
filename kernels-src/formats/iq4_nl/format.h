// GGUF's IQ4_NL: an f16 scale, then 32 nibbles that look up a table.
#pragma once

#include "formats/gguf.h"

namespace lanewise::planar {

struct Iq4Nl : Scaled<Iq4> {
  static constexpr const char* kName = "iq4_nl";
  static constexpr GgufType kGguf = {20, 1, 18};

  LANEWISE_INLINE static Unit read_gguf(const uint8_t* block, int) {
    return read_nibbles(block + 2, 0, read_half(block));
  }
};

}  // namespace lanewise::planar
