// The CPU decoders of the planar formats. formats/steps_simd.h has the contract. A GEMV decoder knows only a
// kind of codes: the GEMV first calls read_factors, and points the cursor at the scales that it wrote.

// What they all read. For the GEMM it stands in for a Source, by the overloads below, which decode whole
// runs.
struct PlanarWeights {
  const uint8_t* codes;
  int64_t stride;
  const uint8_t* scales;
  int64_t scale_stride;
  planar::Layout layout;
  DecodeUnits decoder = unit_decoder(layout.format);
  FactorReader reader = factor_reader(layout.format);
  // Of a unit. In a very short row, the padding counts too.
  int low_bytes = layout.high_start / layout.units, high_bytes = layout.code_bytes / layout.units - low_bytes;

  LANEWISE_INLINE void decode(int row, int at, int count, float* weights) const {
    decoder(layout, codes + row * stride, scales + row * scale_stride, at / kUnitWeights,
            count / kUnitWeights, weights);
  }

  LANEWISE_INLINE bool has_offsets() const { return reader.has_offsets; }

  LANEWISE_INLINE void read_factors(int row, int begin, int end, int rows_ahead, RowFactors& factors) const {
    reader.read(layout, scales + row * scale_stride, begin / kUnitWeights, (end - begin) / kUnitWeights,
                rows_ahead * scale_stride, factors);
  }

  LANEWISE_INLINE void enqueue(int row, int at, int count, PrefetchQueue& queue) const {
    const int first = at / kUnitWeights, last = (at + count - 1) / kUnitWeights;
    // From a plane that has `size` bytes for each 2^shift units.
    const auto add = [&](uintptr_t plane, int size, int shift) {
      if (size > 0 && shift >= 0)
        queue.add(plane + size * (first >> shift), size * ((last >> shift) - (first >> shift) + 1));
    };
    add(address_of(codes, row * stride), low_bytes, 0);
    add(address_of(codes, row * stride + layout.high_start), high_bytes, 0);
    add(address_of(scales, row * scale_stride), 4, layout.word_shift);
    add(address_of(scales, row * scale_stride + layout.halves_start), 2, layout.half_shift);
  }
};

template <class Dot>
LANEWISE_INLINE void pack_row(const PlanarWeights& weights, int row, int first, int words, uint32_t* to) {
  if constexpr (Dot::kValues == 1) {
    weights.decode(row, first, words, reinterpret_cast<float*>(to));
  } else {
    alignas(F32) float values[2 * kPanelWords];
    weights.decode(row, first, 2 * words, values);
    for (int i = 0; i < words; i += kLanes)
      store(to + i, round_to_pairs(load(values + 2 * i), load(values + 2 * i + kLanes)));
  }
}

template <class Dot>
void pack_mn_major(const PlanarWeights& weights, int first_row, int size_k, int first, int count,
                   uint32_t* panel, int pitch) {
  for (int word = 0; word < words_for<Dot>(size_k); ++word, panel += pitch) {
    alignas(F32) float values[2][kPanelWords];
    for (int i = 0; i < Dot::kValues; ++i) {
      float* to = Dot::kValues == 1 ? reinterpret_cast<float*>(panel) : values[i];
      if (const int k = k_of<Dot>(word) + i * kLanes; k < size_k) {
        weights.decode(first_row + k, first, count, to);
      } else {
        std::memset(to, 0, count * sizeof *to);
      }
    }
    if constexpr (Dot::kValues == 2) {
      for (int i = 0; i < count; i += kLanes)
        store(panel + i, round_to_pairs(load(values[0] + i), load(values[1] + i)));
    }
    for (int i = count; i < round_up(count, kTileSums); i += kLanes) store(panel + i, U32{});
  }
}

inline void add_weighted_rows(const PlanarWeights& weights, const WeightedSum& sum) {
  constexpr int kGroup = 16, kRowsAhead = 2 * kGroup, kWidth = 12 * kUnitWeights;
  alignas(F32) float values[kGroup][kWidth];
  const DenseRows<DType::kF32> decoded{reinterpret_cast<const uint8_t*>(values), sizeof values[0], kWidth};
  PrefetchQueue queue;
  for (int i = 0; i < sum.count; i += kGroup) {
    for (int j = 0; j < sum.width; j += kWidth) {
      WeightedSum group = sum;
      group.first_source_row = group.first = 0;
      group.count = lesser(kGroup, sum.count - i), group.width = lesser(kWidth, sum.width - j);
      group.weights += i, group.sums += j;
      for (int g = 0; g < group.count; ++g) {
        weights.decode(sum.first_source_row + i + g, sum.first + j, group.width, values[g]);
        weights.enqueue(sum.first_source_row + i + g + kRowsAhead, sum.first + j, group.width, queue);
      }
      add_row_group<kRegisters / 2 / kBlockVectors>(decoded, group, queue.take());
    }
  }
}

// A position in a row's two planes, and in its factors.
template <int kLowWords, int kHighWords>
struct PlanarCursor {
  ByteCursor<kLanes * kLowWords> low;
  ByteCursor<kLanes * kHighWords> high;
  const float* scales;

  LANEWISE_INLINE PlanarCursor(const PlanarWeights& weights, int row, int at)
      : low{weights.codes + row * weights.stride + at / 8 * kLowWords},
        high{weights.codes + row * weights.stride + weights.layout.high_start + at / 8 * kHighWords} {}

  LANEWISE_INLINE void pad(int count, U32* room) {
    low.pad(count, room);
    if constexpr (kHighWords > 0) high.pad(count, room + 1);
  }

  // Each quad gets its unit's scale for this half.
  LANEWISE_INLINE F32 scale(int half) const {
    return F32(spread_words<1>(scales + half * RowFactors::kPitch));
  }
};

// The GEMV's decoder for four-bit codes, which look up their bf16 values.
template <bool kIsInterleaved, int kScales>
struct NibbleWeights : PlanarWeights {
  static_assert(kIsInterleaved || kScales == 1);
  static constexpr bool kStepsAreBf16 = true;
  using Cursor = PlanarCursor<4, 0>;

  const NibbleTable* table;

  LANEWISE_INLINE Cursor cursor(int row, int at) const { return {*this, row, at}; }

  LANEWISE_INLINE static void arrange(F32 (&x)[kStepVectors]) {
    if constexpr (!kIsInterleaved) {
      constexpr int kHalf = kBlockVectors / 2;
      F32 stored[kStepVectors];
      LANEWISE_UNROLL
      for (int i = 0; i < kStepVectors / 2; ++i) {
        const int low = i / kHalf * kBlockVectors + i % kHalf;
        stored[2 * i] = interleave<0>(x[low], x[low + kHalf], EachLane{});
        stored[2 * i + 1] = interleave<1>(x[low], x[low + kHalf], EachLane{});
      }
      std::memcpy(x, stored, sizeof stored);
    }
    permute_like_nibbles(x);
  }

  LANEWISE_INLINE auto take_step(Cursor& cursor, int rows_ahead) const {
    cursor.low.prefetch_step(rows_ahead * stride);
    // look_up_nibbles leaves a unit's halves in different lanes, or where kNibbleRun is 4, in different
    // pairs.
    PairStep<kNibbleRun == 4 ? kScales : 1> step;
    look_up_nibbles(*table, load<U32>(cursor.low.take()), step.pairs);
    if constexpr (kScales == 2 && kNibbleRun == 8) {
      step.scales[0] = lane_numbers() % 4 < 2 ? cursor.scale(0) : cursor.scale(1);
    } else {
      for (int half = 0; half < kScales; ++half) step.scales[half] = cursor.scale(half);
    }
    cursor.scales += kStepBlocks;
    return step;
  }
};

// The GEMV's decoder for integers of any other width. A byte at the top of a lane converts with its sign, but
// comes out 2^24 times too large, so the activations are made as much smaller.
template <class Codes>
struct ByteWeights : PlanarWeights {
  static_assert(!Codes::kHasTable);
  static constexpr bool kStepsAreBf16 = true;
  using Cursor = PlanarCursor<Codes::kLowWords, Codes::kHighWords>;

  // Vector i has byte i / 2 of each lane of half i % 2.
  struct Step {
    UnitHalves codes;
    F32 scales[Codes::kScales];

    LANEWISE_INLINE F32 value(int i) const {
      return to_float(I32(top_byte(U32(U8(codes.halves[i % 2]) - uint8_t{Codes::kCentre}), i / 2)));
    }

    template <class Dot>
    LANEWISE_INLINE U32 word(int i) const {
      if constexpr (Dot::kValues == 1) {
        return U32(value(i));
      } else if constexpr (constexpr int kCount = planar::kCodeCount<Codes>; kCount <= 64) {
        return look_up_pairs(planar::kBf16Values<Codes, greater(32, kCount), 24>.entries,
                             codes.halves[i % 2] >> i / 2 * 8);
      } else {
        return Dot::join(value(i), value(i + 4));
      }
    }
  };

  LANEWISE_INLINE Cursor cursor(int row, int at) const { return {*this, row, at}; }

  LANEWISE_INLINE static void arrange(F32 (&x)[kStepVectors]) {
    constexpr int kHalf = kBlockVectors / 2;
    F32 halves[2][4];
    LANEWISE_UNROLL
    for (int i = 0; i < kStepVectors; ++i)
      halves[i / kHalf % 2][i / kBlockVectors * kHalf + i % kHalf] = x[i];
    deinterleave<4>(halves[0]);
    deinterleave<4>(halves[1]);
    LANEWISE_UNROLL
    for (int i = 0; i < kStepVectors; ++i) x[i] = halves[i % 2][i / 2] * 0x1p-24f;
  }

  LANEWISE_INLINE Step take_step(Cursor& cursor, int rows_ahead) const {
    cursor.low.prefetch_step(rows_ahead * stride);
    cursor.high.prefetch_step(rows_ahead * stride);
    Step step{load_halves<Codes>(cursor.low.take(), cursor.high.take()), {}};
    for (int half = 0; half < Codes::kScales; ++half) step.scales[half] = cursor.scale(half);
    cursor.scales += kStepBlocks;
    return step;
  }
};

template <class Codes>
LANEWISE_INLINE auto step_decoder(const PlanarWeights& weights) {
  if constexpr (planar::kCodeCount<Codes> == 16) {
    return NibbleWeights<planar::kIsInterleaved<Codes>, Codes::kScales>{weights,
                                                                        &planar::kNibbleValues<Codes>};
  } else {
    return ByteWeights<Codes>{weights};
  }
}
