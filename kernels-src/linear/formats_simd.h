// How each weight format is read. Beside block() (lines_simd.h), which gives finished weights in order, each
// has a faster way for streaming: a Cursor reads a step of kStep values, in whatever order is cheapest, with
// the scales apart. arrange() puts activations in that order, so the weights keep their checkpoint layout.

inline constexpr int kStepVectors = 8;
inline constexpr int kStep = kStepVectors * kLanes;
inline constexpr int kStepBlocks = kLanes / 4;  // A block of 32 codes fills a quad of lanes.

struct FloatStep {
  F32 values[kStepVectors];
  F32 scale;

  template <class Dot>
  LANEWISE_INLINE U32 word(int i) const {
    return U32(values[i]);
  }
};

// Vectors i and i + 4 are the low and high bf16 halves of pairs[i].
struct PairStep {
  U32 pairs[kStepVectors / 2];
  F32 scale;

  template <class Dot>
  LANEWISE_INLINE U32 word(int i) const {
    if constexpr (Dot::kValues == 2) return pairs[i];
    return i < 4 ? pairs[i] << 16 : pairs[i - 4] & 0xFFFF0000;
  }
};

// Moves each value of a step to where look_up_nibbles puts the code with the same index.
LANEWISE_INLINE void deal_like_nibbles(F32 (&x)[kStepVectors]) {
  if constexpr (kNibbleRun == 4) {  // The first halves of both blocks go first.
    std::swap(x[2], x[4]);
    std::swap(x[3], x[5]);
  }
  deal<kNibbleRun>(x);
}

// A place in a line that has kBytes for each step.
template <int kBytes>
struct ByteCursor {
  const uint8_t* at;

  // The next step's bytes. If it has only `count` values, they are a copy in `room`, with zeros after.
  LANEWISE_INLINE const uint8_t* take(int count, uint8_t (&room)[kBytes]) {
    if (count == kStep) return (at += kBytes) - kBytes;
    copy_padded(at, count * kBytes / kStep, room, kBytes);
    return room;
  }

  LANEWISE_INLINE void prefetch_step(int64_t offset) const { prefetch(address_of(at, offset), kBytes); }
};

template <DType kDType>
struct DenseWeights : DenseLines<kDType> {
  static constexpr bool kStepsAreBf16 = kDType == DType::kBF16, kBlocksAreBf16 = kStepsAreBf16;
  static constexpr int kStepBytes = kStep * size_of(kDType);
  using Cursor = ByteCursor<kStepBytes>;

  LANEWISE_INLINE static void arrange(F32 (&x)[kStepVectors]) { deal<kStepsAreBf16 ? 2 : 1>(x); }

  LANEWISE_INLINE Cursor cursor(int line, int at) const {
    return {this->data + line * this->stride + at * size_of(kDType)};
  }

  LANEWISE_INLINE auto take_step(Cursor& cursor, int count, int lines_ahead) const {
    cursor.prefetch_step(lines_ahead * this->stride);
    uint8_t room[kStepBytes];
    const uint8_t* from = cursor.take(count, room);
    std::conditional_t<kStepsAreBf16, PairStep, FloatStep> step;
    if constexpr (kStepsAreBf16) {
      LANEWISE_UNROLL
      for (int i = 0; i < 4; ++i) step.pairs[i] = load<U32>(from + i * sizeof(U32));
    } else {
      LANEWISE_UNROLL
      for (int i = 0; i < kStepVectors; ++i) step.values[i] = load_floats(kDType, from, i * kLanes);
    }
    step.scale = splat(1.0f);
    return step;
  }
};

struct Mxfp4Weights {
  static constexpr bool kStepsAreBf16 = true, kBlocksAreBf16 = true;

  struct Cursor {
    ByteCursor<kStep / 2> codes;
    ByteCursor<kStepBlocks> scales;
  };

  const uint8_t* codes;
  int64_t stride;
  const uint8_t* scales;
  int64_t scale_stride;

  LANEWISE_INLINE Cursor cursor(int line, int at) const {
    const int64_t block = at / mxfp4::kBlockSize;
    return {{codes + line * stride + block * mxfp4::kBlockBytes}, {scales + line * scale_stride + block}};
  }

  // Blocks with extreme scales read as zeros here: see cpu_extremes.h.
  LANEWISE_INLINE Block block(int line, int at) const {
    const Cursor from = cursor(line, at);
    const float scale = kFoldedScales.scales[*from.scales.at];
    Block block;
    LANEWISE_UNROLL
    for (int v = 0; v < kBlockVectors; ++v)
      block.vectors[v] = load_nibbles(kMxfp4Values, from.codes.at + v * kLanes / 2) * scale;
    return block;
  }

  LANEWISE_INLINE void enqueue(int line, int at, int count, PrefetchQueue& queue) const {
    const int64_t block = at / mxfp4::kBlockSize;
    queue.add(address_of(codes, line * stride + block * mxfp4::kBlockBytes), count / 2);
    queue.add(address_of(scales, line * scale_stride + block), count / mxfp4::kBlockSize);
  }

  LANEWISE_INLINE static void arrange(F32 (&x)[kStepVectors]) { deal_like_nibbles(x); }

  LANEWISE_INLINE PairStep take_step(Cursor& cursor, int count, int lines_ahead) const {
    cursor.codes.prefetch_step(lines_ahead * stride);
    cursor.scales.prefetch_step(lines_ahead * scale_stride);
    uint8_t room[kStep / 2];
    PairStep step;
    look_up_nibbles(kMxfp4Values, load<U32>(cursor.codes.take(count, room)), step.pairs);

    uint32_t bytes = 0;
    if (count == kStep) {
      std::memcpy(&bytes, cursor.scales.at, kStepBlocks);
      cursor.scales.at += kStepBlocks;
    } else {
      bytes = 0x7F7F7F7F;  // Ones, since some cores are slow to multiply by a subnormal.
      for (int b = count / mxfp4::kBlockSize - 1; b >= 0; --b) bytes = bytes << 8 | cursor.scales.at[b];
    }
    step.scale = scales_of_quads(bytes);
    return step;
  }
};

// As the general pack_line, but a table that holds the scale makes each block three instructions.
template <class Dot, std::enable_if_t<Dot::kValues == 2, int> = 0>
LANEWISE_INLINE void pack_line(const Mxfp4Weights& weights, int line, int first, int words, uint32_t* to) {
  const Mxfp4Weights::Cursor from = weights.cursor(line, first);
  for (int64_t b = 0; b < words / kLanes; ++b) {
    store(to + b * kLanes, Dot::load_nibbles(kFoldedScales.weights[from.scales.at[b]],
                                             from.codes.at + b * mxfp4::kBlockBytes));
  }
}

struct Q4Weights {
  static constexpr bool kStepsAreBf16 = true, kBlocksAreBf16 = false;
  static constexpr int kStepBytes = kStepBlocks * q4_0::kBlockBytes;
  using Cursor = ByteCursor<kStepBytes>;

  const uint8_t* blocks;
  int64_t stride;

  LANEWISE_INLINE Cursor cursor(int line, int at) const {
    return {blocks + line * stride + at / q4_0::kBlockSize * q4_0::kBlockBytes};
  }

  LANEWISE_INLINE Block block(int line, int at) const {
    const uint8_t* from = cursor(line, at).at;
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

  LANEWISE_INLINE void enqueue(int line, int at, int count, PrefetchQueue& queue) const {
    queue.add(address_of(blocks, line * stride + at / q4_0::kBlockSize * q4_0::kBlockBytes),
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
    deal_like_nibbles(stored);
    std::memcpy(x, stored, sizeof stored);
  }

  LANEWISE_INLINE PairStep take_step(Cursor& cursor, int count, int lines_ahead) const {
    cursor.prefetch_step(lines_ahead * stride);
    uint8_t room[kStepBytes];
    const ScaledQuads quads = load_scaled_quads(cursor.take(count, room));
    PairStep step;
    look_up_nibbles(kQ4Values, quads.codes, step.pairs);
    step.scale = from_f16(quads.scales);
    return step;
  }
};
