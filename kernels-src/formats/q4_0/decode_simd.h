// The CPU decoder of Q4_0. formats/steps_simd.h has the contract.

#include "formats/q4_0/load_simd.h"

struct Q4Weights {
  static constexpr bool kStepsAreBf16 = true, kBlocksAreBf16 = false;
  static constexpr int kStepBytes = kStepBlocks * q4_0::kBlockBytes;
  using Cursor = ByteCursor<kStepBytes>;

  const uint8_t* blocks;
  int64_t stride;

  LANEWISE_INLINE Cursor cursor(int row, int at) const {
    return {blocks + row * stride + at / q4_0::kBlockSize * q4_0::kBlockBytes};
  }

  LANEWISE_INLINE Block block(int row, int at) const {
    const uint8_t* from = cursor(row, at).at;
    const F32 scale = from_f16(U16{} + load<uint16_t>(from));
    Block block;
    LANEWISE_UNROLL
    for (int v = 0; v < kBlockVectors / 2; ++v) {
      const I32 bytes = I32(load_bytes(from + 2 + v * kLanes));
      block.vectors[v] = to_float((bytes & 15) - 8) * scale;
      block.vectors[v + kBlockVectors / 2] = to_float((bytes >> 4) - 8) * scale;
    }
    return block;
  }

  LANEWISE_INLINE void enqueue(int row, int at, int count, PrefetchQueue& queue) const {
    queue.add(address_of(blocks, row * stride + at / q4_0::kBlockSize * q4_0::kBlockBytes),
              count / q4_0::kBlockSize * q4_0::kBlockBytes);
  }

  LANEWISE_INLINE static void arrange(F32 (&x)[kStepVectors]) {
    constexpr int kHalf = kBlockVectors / 2;
    F32 stored[kStepVectors];
    LANEWISE_UNROLL
    for (int i = 0; i < kStepVectors / 2; ++i) {
      const int low = i / kHalf * kBlockVectors + i % kHalf;
      stored[2 * i] = interleave<0>(x[low], x[low + kHalf], EachLane{});
      stored[2 * i + 1] = interleave<1>(x[low], x[low + kHalf], EachLane{});
    }
    permute_like_nibbles(stored);
    std::memcpy(x, stored, sizeof stored);
  }

  LANEWISE_INLINE PairStep take_step(Cursor& cursor, int count, int rows_ahead) const {
    cursor.prefetch_step(rows_ahead * stride);
    uint8_t room[kStepBytes];
    const ScaledQuads quads = load_scaled_quads(cursor.take(count, room));
    PairStep step;
    look_up_nibbles(kQ4Values, quads.codes, step.pairs);
    step.scale = from_f16(quads.scales);
    return step;
  }
};
