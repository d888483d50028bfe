// The CPU decoder of MXFP4. formats/steps_simd.h has the contract.

struct Mxfp4Weights {
  static constexpr bool kStepsAreBf16 = true, kBlocksAreBf16 = true;

  struct Cursor {
    ByteCursor<kStep / 2> codes;
    ByteCursor<kStepBlocks> scales;

    LANEWISE_INLINE void pad(int count, U32* room) {
      codes.pad(count, room);
      uint32_t bytes = 0x7F7F7F7F;  // Scales of 1: byte 0 is subnormal, which is slow on some cores.
      for (int b = count / mxfp4::kBlockSize - 1; b >= 0; --b) bytes = bytes << 8 | scales.at[b];
      store(room + 1, bytes);
      scales.at = reinterpret_cast<const uint8_t*>(room + 1);
    }
  };

  const uint8_t* codes;
  int64_t stride;
  const uint8_t* scales;
  int64_t scale_stride;

  LANEWISE_INLINE Cursor cursor(int row, int at) const {
    const int64_t block = at / mxfp4::kBlockSize;
    return {{codes + row * stride + block * mxfp4::kBlockBytes}, {scales + row * scale_stride + block}};
  }

  // Blocks with extreme scales read as zeros here: the caller adds them in a slower pass.
  LANEWISE_INLINE Block block(int row, int at) const {
    const Cursor from = cursor(row, at);
    const float scale = kFoldedScales.scales[*from.scales.at];
    Block block;
    LANEWISE_UNROLL
    for (int v = 0; v < kBlockVectors; ++v)
      block.vectors[v] = load_nibbles(kMxfp4Values, from.codes.at + v * kLanes / 2) * scale;
    return block;
  }

  LANEWISE_INLINE void enqueue(int row, int at, int count, PrefetchQueue& queue) const {
    const int64_t block = at / mxfp4::kBlockSize;
    queue.add(address_of(codes, row * stride + block * mxfp4::kBlockBytes), count / 2);
    queue.add(address_of(scales, row * scale_stride + block), count / mxfp4::kBlockSize);
  }

  LANEWISE_INLINE static void arrange(F32 (&x)[kStepVectors]) { permute_like_nibbles(x); }

  LANEWISE_INLINE PairStep<> take_step(Cursor& cursor, int rows_ahead) const {
    cursor.codes.prefetch_step(rows_ahead * stride);
    cursor.scales.prefetch_step(rows_ahead * scale_stride);
    PairStep<> step;
    look_up_nibbles(kMxfp4Values, load<U32>(cursor.codes.take()), step.pairs);
    uint32_t bytes = 0;
    std::memcpy(&bytes, cursor.scales.take(), kStepBlocks);
    step.scales[0] = e8m0_by_quad(bytes);
    return step;
  }
};

// Overloads the general pack_row. With the scale already in the table, a block takes three instructions.
template <class Dot, std::enable_if_t<Dot::kValues == 2, int> = 0>
LANEWISE_INLINE void pack_row(const Mxfp4Weights& weights, int row, int first, int words, uint32_t* to) {
  const Mxfp4Weights::Cursor from = weights.cursor(row, first);
  for (int64_t b = 0; b < words / kLanes; ++b) {
    store(to + b * kLanes, Dot::load_nibbles(kFoldedScales.weights[from.scales.at[b]],
                                             from.codes.at + b * mxfp4::kBlockBytes));
  }
}
