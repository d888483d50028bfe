// Decodes MXFP4 for dot2 and WMMA on RDNA3. formats/gpu.cuh has the contract.
#pragma once

#include "formats/e2m1_rdna3.cuh"
#include "formats/gpu.cuh"
#include "formats/mxfp4/scale_bands.cuh"

namespace lanewise::gpu {

// A lane has one block in each of its rows.
template <class T>
struct Mxfp4SliceDecoder : E2m1Order {
  LANEWISE_DEVICE static float decode(const Vector16 (&codes)[1], uint32_t scale, Vector16 (&weights)[4]) {
    MagnitudeTable<T>(1.0f).decode_block(codes[0].word, weights);
    return mxfp4::scale_value(scale);
  }
};

using Mxfp4InputOrder = NaturalOrder;

template <class T, int kTileK, bool kFeedsWgmma>
struct Mxfp4KMajorDecoder {
  static constexpr int kScales = kTileK / 32;

  const KMajorTile<kLanes, kTileK / 4> codes;  // The warp's own rows.
  const float (&factors)[kScales];

  LANEWISE_DEVICE static int scale_row(int) { return lane_id(); }
  LANEWISE_DEVICE static int scale_block(int i) { return i; }

  template <class Tile>
  LANEWISE_DEVICE Mxfp4KMajorDecoder(Tile tile, int warp, const uint32_t (&)[kScales],
                                     const float (&factors)[kScales])
      : codes{{tile.base + tile.place(kLanes * warp, 0)}}, factors(factors) {}

  template <class Use>
  LANEWISE_DEVICE void decode(Use use) const {
    LANEWISE_UNROLL
    for (int k = 0; k < kTileK; k += 32) {
      FragmentA fragments[2][2];
      decode_block(fragments, k);
      use(fragments, k);
    }
  }

  LANEWISE_DEVICE void decode_block(FragmentA (&fragments)[2][2], int k) const {
    const MagnitudeTable<T> table(factors[k / 32]);
    const Vector16 all =
        *shared_at<Vector16>(codes.offset(codes.place(lane_id(), 0), codes.place(0, k / 32)));
    LANEWISE_UNROLL
    for (int w = 0; w < 4; ++w) {
      uint32_t pairs[4];
      table.decode(pick_bytes(all.word[w], all.word[w] >> 4, 0x05010400u), pairs);
      table.decode(pick_bytes(all.word[w], all.word[w] >> 4, 0x07030602u), pairs + 2);
      LANEWISE_UNROLL
      for (int i = 0; i < 4; ++i) share_own_row(fragments[w / 2], w % 2 * 4 + i, pairs[i]);
    }
  }
};

// Here each k has its own scale, so codes are looked up unscaled, as f16, and then multiplied.
template <class T, int kTileK>
struct Mxfp4NMajorDecoder {
  static_assert(kTileK == kLanes);
  static constexpr int kScales = 1;

  const KMajorTile<kTileK, 64> codes;  // For each k, one block of codes for each of eight warps.
  uint32_t own;
  float factor;

  LANEWISE_DEVICE static int scale_row(int) { return lane_id(); }
  LANEWISE_DEVICE static int code_of(int tile, int row) { return 2 * row + tile; }

  LANEWISE_DEVICE Mxfp4NMajorDecoder(KMajorTile<kTileK, 64> tile, int warp, const uint32_t (&)[kScales],
                                     const float (&factors)[kScales])
      : codes(tile), own(tile.place(0, warp) + lane_id() % 16), factor(factors[0]) {}

  template <class Use>
  LANEWISE_DEVICE void decode(Use use) const {
    FragmentA fragments[2][2];
    const MagnitudeTable<F16> table(1.0f);
    // Each half-wave decodes one fragment: the lower from the low nibbles, and the upper from the high.
    const int shift = lane_id() / 16 * 4;
    LANEWISE_UNROLL
    for (int k = 0; k < kTileK; k += 4) {
      uint32_t bytes = 0;
      LANEWISE_UNROLL
      for (int i = 0; i < 4; ++i)
        bytes |= uint32_t{*shared_at<uint8_t>(codes.offset(own, codes.place(k + i, 0)))} << 8 * i;
      uint32_t pairs[2];
      table.decode(bytes >> shift, pairs);
      LANEWISE_UNROLL
      for (int i = 0; i < 2; ++i) {
        const float2 values = unpack<F16>(pairs[i]);
        // Adding -0 changes nothing, and lets one v_fma_mix both widen and multiply.
        const float first = fmaf(values.x, read_lane(factor, k + 2 * i), -0.0f);
        const float second = fmaf(values.y, read_lane(factor, k + 2 * i + 1), -0.0f);
        share_own_row(fragments[k / 16], k % 16 / 2 + i, pack_exact<T>(first, second));
      }
    }
    use(fragments, 0);
  }
};

}  // namespace lanewise::gpu
