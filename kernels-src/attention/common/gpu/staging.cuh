// Epilogue staging: passes a warp's 16 rows of accumulators through shared memory, so that each thread can
// store whole 16-byte vectors.
#pragma once

#include "arch/values.cuh"
#include "attention/choose.h"
#include "attention/common/gpu/kv_formats.cuh"

namespace lanewise::attention {

// The f32 kernels pass `float` where the others pass a format or a 16-bit type.
template <class T>
inline constexpr bool kIsF32 = std::is_same_v<T, float>;

template <class T>
using ElementOf = std::conditional_t<kIsF32<T>, float, uint16_t>;

template <class Body>
Status with_float_type(DType dtype, Body body) {
  return dtype == DType::kF32 ? body(float{}) : gpu::with_element_type(dtype, body);
}

template <class T>
LANEWISE_DEVICE void store_channels(ElementOf<T>* to, const gpu::F32x8& channels) {
  if constexpr (kIsF32<T>) {
    *reinterpret_cast<gpu::F32x8*>(to) = channels;
  } else {
    gpu::store_narrowed<T>(to, channels);
  }
}

template <int kWarps>
LANEWISE_DEVICE void sync_warps() {
  kWarps > 1 ? gpu::sync_block() : gpu::sync_warp();
}

// Scales each row by its factor, and calls write(row, channel, sums) for each eight channels of the first
// `rows`. With kWarps above 1, the block's warps hold partial sums of the same rows, which are added. Their
// staging buffers must then start at offset 0. Products with values of the format Kv may have their channels
// in another order.
template <int kWarps, class Kv = gpu::F16, int kTiles, class Write>
LANEWISE_DEVICE void store_through_staging(uint32_t own_staging, const gpu::Accumulator (&tiles)[kTiles],
                                           const float (&factors)[gpu::Accumulator::kRowSlots], int rows,
                                           int head_size, Write write) {
  using namespace gpu;
  constexpr int kStagingTiles = kStagingChannels / 16, kRowVectors = kStagingChannels / kVectorElements,
                kWriters = kWarps * kLanes;
  LANEWISE_UNROLL
  for (int pass = 0; pass < kTiles / kStagingTiles; ++pass) {
    sync_warps<kWarps>();
    LANEWISE_UNROLL
    for (int i = 0; i < kStagingTiles * Accumulator::kValues; ++i) {
      const int tile = i / Accumulator::kValues, value = i % Accumulator::kValues,
                slot = Accumulator::slot_of(value);
      shared_at<float>(own_staging)[Accumulator::row(slot) * kStagingStride + 16 * tile +
                                    KvTraits<Kv>::channel_of(Accumulator::column(value))] =
          tiles[pass * kStagingTiles + tile].values[value] * factors[slot];
    }
    sync_warps<kWarps>();
    const int column = thread_id() % kRowVectors * kVectorElements,
              channel = pass * kStagingChannels + column;
    LANEWISE_NO_UNROLL
    for (int row = thread_id() % kWriters / kRowVectors; row < lesser(rows, 16) && channel < head_size;
         row += kWriters / kRowVectors) {
      const uint32_t place = (kWarps > 1 ? 0 : own_staging) + 4 * (row * kStagingStride + column);
      F32x8 sums = *shared_at<F32x8>(place);
      LANEWISE_UNROLL
      for (int warp = 1; warp < kWarps; ++warp) {
        const F32x8 part = *shared_at<F32x8>(place + warp * kStagingBytes);
        LANEWISE_UNROLL
        for (int i = 0; i < kVectorElements; ++i) sums.values[i] += part.values[i];
      }
      write(row, channel, sums);
    }
  }
}

}  // namespace lanewise::attention
