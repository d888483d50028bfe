// Tiles of e4m3 on NVIDIA. They stay bytes in shared memory, and each fragment is decoded to f16 as it loads.
//
// ldmatrix moves 16-bit units, so a fragment's 16 channels come out reordered. The other side follows:
//
//     a K-major tile's k      channels 0 1 4 5 8 9 12 13 | 2 3 6 7 10 11 14 15      see place_of_pair
//     an MN-major tile's n    channels 0 2 4 6 8 10 12 14 | 1 3 5 7 9 11 13 15      see channel_of
#pragma once

#include "arch/gpu.cuh"
#include "arch/nvidia/half_loads.cuh"
#include "formats/e4m3.h"

namespace lanewise::gpu::e4m3 {

inline constexpr float kDecodedShare = 1.0f;  // Of a code's value.
inline constexpr int kCopyElements = 16;      // What a thread copies at once.
inline constexpr int kTileBytesPerElement = 1;

// Where pair i of 16 channels goes, in the operand that multiplies a K-major tile.
LANEWISE_DEVICE constexpr int place_of_pair(int i) { return i / 2 + i % 2 * 4; }

// The channel in a column of a product with an MN-major tile.
LANEWISE_DEVICE int channel_of(int column) { return column % 8 * 2 + column / 8; }

// Four codes, as two pairs of f16.
LANEWISE_DEVICE uint2 decode(uint32_t codes) {
  uint2 pairs;
#if __CUDA_ARCH__ >= 890
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.rn.f16x2.e4m3x2 %0, low; "
      "cvt.rn.f16x2.e4m3x2 %1, high; }"
      : "=r"(pairs.x), "=r"(pairs.y)
      : "r"(codes));
#else
  constexpr uint32_t kTwice256 = 0x5C005C00u;
  const F16Bytes bytes = e4m3_in_f16(codes);
  pairs.x = multiply_pairs<F16>(__byte_perm(bytes.lows, bytes.highs, 0x5140), kTwice256);
  pairs.y = multiply_pairs<F16>(__byte_perm(bytes.lows, bytes.highs, 0x7362), kTwice256);
#endif
  return pairs;
}

LANEWISE_DEVICE void store_codes(void* to, uint64_t codes) { *static_cast<uint64_t*>(to) = codes; }

// Loads 16 bytes of each of 16 rows: the first eight rows to words[0], and the rest to words[1].
template <bool kTranspose, class Tile>
LANEWISE_DEVICE void load_codes(uint32_t (&words)[2], Tile tile, int row, int channel) {
  ldmatrix_x2<kTranspose>(words, tile.offset(tile.place(lane_id() % 16, 0), tile.place(row, channel / 16)));
}

template <int kRowCount, int kTileK>
struct KMajorTile : SwizzledTile<kRowCount, kTileK / 2> {
  template <class>
  LANEWISE_DEVICE FragmentB load(int row, int k) const {
    uint32_t words[2];  // Channels 4t to 4t + 3 of rows g and 8 + g.
    load_codes<false>(words, *this, row, k);
    const uint2 first = decode(words[0]), second = decode(words[1]);
    return {{first.x, first.y, second.x, second.y}};
  }
};

template <int kTileK, int kRowCount>
struct MnMajorTile : SwizzledTile<kTileK, kRowCount / 2> {
  template <class>
  LANEWISE_DEVICE FragmentB load(int row, int k) const {
    uint32_t words[2];  // Channels 2g and 2g + 1 at k = 2t, and then at 2t + 1. The second is 8 further in k.
    load_codes<true>(words, *this, k, row);
    constexpr uint32_t kEvenThenOdd = 0x3120;
    const uint2 first = decode(__byte_perm(words[0], 0, kEvenThenOdd)),
                second = decode(__byte_perm(words[1], 0, kEvenThenOdd));
    return {{first.x, second.x, first.y, second.y}};
  }
};

// Its copies take no cache policy, which ptxas 13 miscompiles in these kernels.
template <class Tile, int kThreads>
class TileCopy : public gpu::TileCopy<Tile, kThreads> {
 public:
  // Rows that are not whole, aligned vectors are copied 8 bytes at a time.
  LANEWISE_DEVICE void describe_rows(int length, bool are_vectors) {
    length_ = length;
    are_vectors_ = are_vectors;
  }

  LANEWISE_DEVICE void start(Tile tile, int i, const uint8_t* from, bool present) {
    const uint32_t to = this->offset(tile, i);
    if (are_vectors_) return copy_async(to, from, present);
    copy_half_async(to, from, present);
    copy_half_async(to + 8, from + 8, present && this->vector(i) * kCopyElements + 8 < length_);
  }

 private:
  int length_;
  bool are_vectors_;
};

}  // namespace lanewise::gpu::e4m3
