// How each weight format is read. Beside load() (lines_simd.h), which gives finished weights in order, each
// has a faster way for decoding: a step of kStep values, in whatever order is cheapest, with the scales
// apart. The activations are arranged to match, so the weights stay in their checkpoint layout.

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

// In each format, step(line, at, count) reads the `count` values from `at`, and takes the rest as zeros.
template <DType kDType>
struct DenseWeights : DenseLines<kDType> {
  static constexpr bool kFitsBf16 = kDType == DType::kBF16;

  LANEWISE_INLINE static void arrange(F32 (&x)[kStepVectors]) { deal<kFitsBf16 ? 2 : 1>(x); }

  LANEWISE_INLINE auto step(int line, int at, int count) const {
    const uint8_t* from = this->data + line * this->stride + at * size_of(kDType);
    if constexpr (kFitsBf16) {
      PairStep step;
      LANEWISE_UNROLL
      for (int i = 0; i < 4; ++i) step.pairs[i] = U32(load_floats(DType::kF32, from, i * kLanes, count / 2));
      step.scale = splat(1.0f);
      return step;
    } else {
      FloatStep step;
      LANEWISE_UNROLL
      for (int i = 0; i < kStepVectors; ++i) step.values[i] = load_floats(kDType, from, i * kLanes, count);
      step.scale = splat(1.0f);
      return step;
    }
  }
};

struct Mxfp4Weights {
  static constexpr bool kFitsBf16 = true;

  const uint8_t* codes;
  int64_t stride;
  int length;
  const uint8_t* scales;
  int64_t scale_stride;

  // Blocks with extreme scales read as zeros here: see cpu_extremes.h.
  LANEWISE_INLINE F32 load(int line, int at) const {
    if (at >= length) return F32{};
    const unsigned i = at;
    return load_nibbles(kMxfp4Values, codes + line * stride + i / 2) *
           kOrdinaryScales.values[scales[line * scale_stride + i / mxfp4::kBlockSize]];
  }

  LANEWISE_INLINE void prefetch_values(int line, int at, int count) const {
    const unsigned i = at;
    prefetch(codes, line * stride + i / 2, count / 2);
    prefetch(scales, line * scale_stride + i / mxfp4::kBlockSize, count / mxfp4::kBlockSize + 1);
  }

  LANEWISE_INLINE static void arrange(F32 (&x)[kStepVectors]) { deal<8>(x); }

  LANEWISE_INLINE PairStep step(int line, int at, int count) const {
    const unsigned i = at;
    const uint8_t* from = codes + line * stride + i / 2;
    PairStep step;
    look_up_nibbles(kMxfp4Values, U32(load_floats(DType::kF32, from, 0, count / 8)), step.pairs);

    const uint8_t* scale_bytes = scales + line * scale_stride + i / mxfp4::kBlockSize;
    uint32_t bytes = 0x7F7F7F7F;
    if (count == kStep) {
      bytes = 0;
      std::memcpy(&bytes, scale_bytes, kStepBlocks);
    } else {
      for (int b = count / mxfp4::kBlockSize - 1; b >= 0; --b) bytes = bytes << 8 | scale_bytes[b];
    }
    // As mxfp4::scale_value: byte 0 becomes 2^-127, and byte 255 infinity, which the last step makes NaN.
    const F32 scale = F32(larger(I32(spread_over_quads(bytes) >> 1), I32(splat(0x00400000u))));
    step.scale = mul_add(scale, F32{}, scale);
    return step;
  }
};

// A block is an f16 scale, then 16 bytes that each pair element j with j + 16.
struct Q4Weights {
  static constexpr bool kFitsBf16 = false;

  const uint8_t* blocks;
  int64_t stride;
  int length;

  LANEWISE_INLINE const uint8_t* block_at(int line, unsigned at) const {
    return blocks + line * stride + at / kQ4BlockSize * kQ4BlockBytes;
  }

  LANEWISE_INLINE F32 load(int line, int at) const {
    if (at >= length) return F32{};
    const uint8_t* block = block_at(line, at);
    const I32 nibbles = I32(load_bytes(block + 2 + (at & 15)) >> (at & 16) / 4 & 15);
    return to_float(nibbles - 8) * from_f16(U16{} + static_cast<uint16_t>(block[0] | block[1] << 8));
  }

  LANEWISE_INLINE void prefetch_values(int line, int at, int count) const {
    prefetch(blocks, line * stride + at / kQ4BlockSize * kQ4BlockBytes, count / kQ4BlockSize * kQ4BlockBytes);
  }

  LANEWISE_INLINE static void arrange(F32 (&x)[kStepVectors]) {
    constexpr int kHalf = kQ4BlockSize / 2 / kLanes;
    F32 stored[kStepVectors];
    LANEWISE_UNROLL
    for (int i = 0; i < kStepVectors / 2; ++i) {
      const int low = i / kHalf * 2 * kHalf + i % kHalf;
      stored[2 * i] = interleave<0>(x[low], x[low + kHalf], EachLane{});
      stored[2 * i + 1] = interleave<1>(x[low], x[low + kHalf], EachLane{});
    }
    deal<8>(stored);
    std::memcpy(x, stored, sizeof stored);
  }

  LANEWISE_INLINE PairStep step(int line, int at, int count) const {
    const uint8_t* from = block_at(line, at);
    uint8_t padded[kStepBlocks * kQ4BlockBytes];
    if (count < kStep) {
      std::memset(padded, 0, sizeof padded);
      from = static_cast<uint8_t*>(std::memcpy(padded, from, count / kQ4BlockSize * kQ4BlockBytes));
    }
    PairStep step;
    look_up_nibbles(kQ4Values, load_quads(from + 2, kQ4BlockBytes), step.pairs);
    step.scale = from_f16(narrow(first_of_each_quad(load_quads(from, kQ4BlockBytes), EachLane{}) & 0xFFFF));
    return step;
  }
};
