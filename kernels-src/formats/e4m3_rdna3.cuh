// Tiles of e4m3 on RDNA3. e4m3_nvidia.cuh says what each shared name means.
//
// A copy passes through registers, and decodes there, so the tiles are ordinary ones of f16. Decoding
// fragments would cost twice as much for each wave that loads them, since both half-waves hold all of one.
#pragma once

#include "arch/gpu.cuh"
#include "formats/e4m3.h"

namespace lanewise::gpu::e4m3 {

inline constexpr float kDecodedShare = kE4m3InF16;
inline constexpr int kCopyElements = kVectorElements;
inline constexpr int kTileBytesPerElement = 2;

LANEWISE_DEVICE constexpr int place_of_pair(int i) { return i; }
LANEWISE_DEVICE int channel_of(int column) { return column; }

LANEWISE_DEVICE uint2 decode(uint32_t codes) {
  const F16Bytes bytes = e4m3_in_f16(codes);
  return {pick_bytes(bytes.lows, bytes.highs, 0x05010400u), pick_bytes(bytes.lows, bytes.highs, 0x07030602u)};
}

LANEWISE_DEVICE void store_codes(void* to, uint64_t codes) {
  *(uint64_t __attribute__((address_space(1)))*)to = codes;
}

using gpu::KMajorTile;
using gpu::MnMajorTile;

template <class Tile, int kThreads>
class TileCopy : public gpu::TileCopy<Tile, kThreads> {
  using Decoded = gpu::TileCopy<Tile, kThreads>;

 public:
  LANEWISE_DEVICE void describe_rows(int, bool) {}

  LANEWISE_DEVICE void start(Tile, int i, const uint8_t* from, bool present) {
    codes_[i] = present ? load_global<Codes>(from) : Codes{};
  }

  LANEWISE_DEVICE void finish(Tile tile) {
    LANEWISE_UNROLL
    for (int i = 0; i < Decoded::kVectors; ++i) {
      const uint2 first = decode(codes_[i].x), second = decode(codes_[i].y);
      this->staged[i] = {{first.x, first.y, second.x, second.y}};
    }
    Decoded::finish(tile);
  }

 private:
  using Codes = Vector<uint32_t, 2>;

  Codes codes_[Decoded::kVectors];
};

}  // namespace lanewise::gpu::e4m3
