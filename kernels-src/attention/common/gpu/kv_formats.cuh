// The formats of keys and values, as types: BF16, F16 and E4M3. KvTraits says how a kernel reads each.
#pragma once

#include "arch/values.cuh"
#include "attention/params.h"

#if defined(__HIP__)
#include "formats/e4m3_rdna3.cuh"
#else
#include "formats/e4m3_nvidia.cuh"
#endif

namespace lanewise::attention {

struct E4M3 {};

template <class Kv>
inline constexpr bool kIsE4M3 = std::is_same_v<Kv, E4M3>;

template <class Body>
Status with_kv_format(const AttentionParams& params, Body body) {
  return params.kv_format == KvFormat::kE4m3 ? body(E4M3{}) : gpu::with_element_type(params.dtype, body);
}

// The queries and the output have the same 16 bits.
template <class Kv>
struct KvTraits {
  using Element = uint16_t;
  using Operand = Kv;  // What the products take.
  static constexpr int kCopyElements = gpu::kVectorElements;
  static constexpr int kStages = 1;  // How many steps fit the shared memory of one step in 16 bits.

  template <int kKeys, int kChannels>
  using KeyTile = gpu::KMajorTile<kKeys, kChannels>;
  template <int kKeys, int kChannels>
  using ValueTile = gpu::MnMajorTile<kKeys, kChannels>;
  template <class Tile, int kThreads, bool kIsReadOnce>
  using Copy = gpu::TileCopy<Tile, kThreads, kIsReadOnce>;

  // Which of 16 channels a column of the output's accumulator holds.
  LANEWISE_DEVICE static int channel_of(int column) { return column; }
};

// The products are in f16 whatever the queries' dtype, so one kernel serves both. See e4m3_queries.cuh.
template <>
struct KvTraits<E4M3> {
  using Element = uint8_t;
  using Operand = gpu::F16;
  static constexpr int kCopyElements = gpu::e4m3::kCopyElements;
  static constexpr int kStages = 2 / gpu::e4m3::kTileBytesPerElement;

  template <int kKeys, int kChannels>
  using KeyTile = gpu::e4m3::KMajorTile<kKeys, kChannels>;
  template <int kKeys, int kChannels>
  using ValueTile = gpu::e4m3::MnMajorTile<kKeys, kChannels>;
  template <class Tile, int kThreads, bool>
  using Copy = gpu::e4m3::TileCopy<Tile, kThreads>;

  LANEWISE_DEVICE static int channel_of(int column) { return gpu::e4m3::channel_of(column); }
};

// Stores eight channels of a new key or value in an e4m3 cache.
LANEWISE_DEVICE void store_e4m3(uint8_t* to, const gpu::F32x8& channels, float descale) {
  uint32_t words[2] = {};
  LANEWISE_UNROLL
  for (int i = 0; i < gpu::kVectorElements; ++i)
    words[i / 4] |= e4m3_code(channels.values[i] / descale) << i % 4 * 8;
  gpu::e4m3::store_codes(to, bit_cast<uint64_t>(words));
}

}  // namespace lanewise::attention
