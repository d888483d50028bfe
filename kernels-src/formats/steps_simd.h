// What the CPU decoders of all formats share. A decoder reads weights in two ways.
//
// For the GEMM it is a Source (arch/cpu/matrices_simd.h): block() gives scaled weights, in order.
//
// For the GEMV, take_step() reads the next kStep weights at a Cursor, in whatever order is cheapest, with
// their scales kept apart. arrange() permutes activations into that order, so weights are never repacked. Of
// a step with two scales, vector i takes scales[i % 2]. Before a short last step, the Cursor is told to
// pad(), with kStepVectors vectors of room.

inline constexpr int kStepVectors = 8;
inline constexpr int kStep = kStepVectors * kLanes;
inline constexpr int kStepBlocks = kLanes / 4;  // A block of 32 codes fills a quad of lanes.

struct FloatStep {
  F32 values[kStepVectors];
  F32 scales[1];

  template <class Dot>
  LANEWISE_INLINE U32 word(int i) const {
    return U32(values[i]);
  }
};

// Vectors i and i + 4 are the low and high bf16 halves of pairs[i].
template <int kScales = 1>
struct PairStep {
  U32 pairs[kStepVectors / 2];
  F32 scales[kScales];

  template <class Dot>
  LANEWISE_INLINE U32 word(int i) const {
    if constexpr (Dot::kValues == 2) return pairs[i];
    return i < 4 ? pairs[i] << 16 : pairs[i - 4] & 0xFFFF0000;
  }
};

// Moves each value of a step to where look_up_nibbles puts the code with the same index.
LANEWISE_INLINE void permute_like_nibbles(F32 (&x)[kStepVectors]) {
  if constexpr (kNibbleRun == 4) {  // The first halves of both blocks go first.
    std::swap(x[2], x[4]);
    std::swap(x[3], x[5]);
  }
  deinterleave<kNibbleRun>(x);
}

// A position in a stored row, which has kBytes for each step.
template <int kBytes>
struct ByteCursor {
  const uint8_t* at;

  LANEWISE_INLINE const uint8_t* take() { return (at += kBytes) - kBytes; }

  // Moves to a copy of the row's last `count` values, which zeros fill up to a step.
  LANEWISE_INLINE void pad(int count, void* room) {
    copy_padded(at, count * kBytes / kStep, room, round_up(kBytes, 4 * kLanes));
    at = static_cast<const uint8_t*>(room);
  }

  LANEWISE_INLINE void prefetch_step(int64_t offset) const { prefetch(address_of(at, offset), kBytes); }
};
