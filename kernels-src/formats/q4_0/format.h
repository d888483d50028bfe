// GGUF's Q4_0: an f16 scale, then 16 bytes that each pair code j with code j + 16.
#pragma once

#include "formats/gguf.h"

namespace lanewise::planar {

struct Q4_0 : Scaled<Int4> {
  static constexpr const char* kName = "q4_0";
  static constexpr GgufType kGguf = {2, 1, 18};

  LANEWISE_INLINE static Unit read_gguf(const uint8_t* block, int) {
    return read_nibbles(block + 2, 0, read_half(block));
  }
};

}  // namespace lanewise::planar

// The product with int4 activations reads GGUF's blocks as they are.
namespace lanewise::q4_0 {

inline constexpr int kBlockSize = planar::kUnitWeights, kBlockBytes = planar::Q4_0::kGguf.block_bytes;

}  // namespace lanewise::q4_0
