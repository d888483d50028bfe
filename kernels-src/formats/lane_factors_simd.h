// A planar format's Factors, for a vector of units at once.

// The words and halves of kLanes units, one to a lane. In a format with groups, these stand for the units.
template <class Format>
struct LaneFields {
  const uint8_t *words, *halves;
  int first, end;  // No field is shared across `first`, unless by a whole vector. `end` is the row's.

  LANEWISE_INLINE U32 word() const { return spread<U32, uint32_t, Format::kWordUnits, 4>(words); }
  LANEWISE_INLINE U16 half() const { return spread<U16, uint16_t, Format::kHalfUnits, 2>(halves); }

  // One of the two f16 values in a word that several units share.
  LANEWISE_INLINE F32 word_f16(int i) const {
    return from_f16(spread<U16, uint16_t, Format::kWordUnits, 4>(words + 2 * i));
  }

 private:
  // From fields that lie kPitch bytes apart, and that kSpan units share.
  template <class Vector, class Field, int kSpan, int kPitch>
  LANEWISE_INLINE Vector spread(const uint8_t* plane) const {
    if constexpr (kSpan == 0) {
      return Vector{};
    } else if constexpr (kSpan == 1) {
      static_assert(kPitch == sizeof(Field));
      if (__builtin_expect(first + kLanes <= end, 1)) return load<Vector>(plane + first * kPitch);
      const U32 padded = load_first(plane + first * kPitch, (end - first) * kPitch);
      return load<Vector>(&padded);
    } else {
      const Vector lanes = __builtin_convertvector(lane_numbers(), Vector);
      Vector fields = Vector{} + load<Field>(plane + size_t(first) / kSpan * kPitch);
      LANEWISE_UNROLL
      for (int lane = kSpan; lane < kLanes; lane += kSpan) {
        const Field next = load<Field>(plane + size_t(lesser(first + lane, end - 1)) / kSpan * kPitch);
        fields = lanes < static_cast<Field>(lane) ? fields : Vector{} + next;
      }
      return fields;
    }
  }
};

struct LaneFactors {
  F32 zero, scales[2], offset;

  LANEWISE_INLINE static LaneFactors symmetric(float zero, F32 first, F32 second) {
    return {splat(zero), {first, second}, -F32{}};
  }
};

// Any format's, through its own `factors`. The overloads below give the same bits in less time, since the
// compiler cannot vectorize f16_value.
template <class Format>
LANEWISE_INLINE LaneFactors lane_factors(planar::FormatDefaults, const LaneFields<Format>& fields) {
  uint32_t words[kLanes], halves[kLanes];
  store(words, fields.word());
  store(halves, widen(fields.half()));
  float zeros[kLanes], scales[2][kLanes], offsets[kLanes];
  // Left as a loop, it can be vectorized.
#pragma GCC unroll 1
  for (int lane = 0; lane < kLanes; ++lane) {
    const planar::Factors factors = Format::factors({{}, {}, words[lane], halves[lane]}, fields.first + lane);
    zeros[lane] = factors.zero, offsets[lane] = factors.offset;
    scales[0][lane] = factors.scales[0], scales[1][lane] = factors.scales[1];
  }
  return {load(zeros), {load(scales[0]), load(scales[1])}, load(offsets)};
}

template <class Codes, class Format>
LANEWISE_INLINE LaneFactors lane_factors(planar::Scaled<Codes>, const LaneFields<Format>& fields) {
  const F32 scale = from_f16(fields.half());
  return LaneFactors::symmetric(Codes::kCentre, scale, scale);
}

template <class Codes, class Format>
LANEWISE_INLINE LaneFactors lane_factors(planar::ScaledWithOffset<Codes>, const LaneFields<Format>& fields) {
  const U32 word = fields.word();
  const F32 scale = from_f16(narrow(word & 0xFFFF));
  return {F32{}, {scale, scale}, from_f16(narrow(word >> 16))};
}

template <class Codes, class Format>
LANEWISE_INLINE LaneFactors lane_factors(planar::SignedSubscales<Codes>, const LaneFields<Format>& fields) {
  const U32 half = widen(fields.half());
  const F32 factor = fields.word_f16(0) * 0x1p-24f;
  return LaneFactors::symmetric(Codes::kCentre, to_float(I32(top_byte(half, 0))) * factor,
                                to_float(I32(top_byte(half, 1))) * factor);
}

template <class Codes, class Format>
LANEWISE_INLINE LaneFactors lane_factors(planar::SubscalesAndMinimums<Codes>,
                                         const LaneFields<Format>& fields) {
  const I32 half = I32(widen(fields.half()));
  const F32 scale = to_float(half & 0xFF) * fields.word_f16(0);
  return {F32{}, {scale, scale}, -fields.word_f16(1) * to_float(half >> 8)};
}

template <class Format>
LANEWISE_INLINE LaneFactors lane_factors(planar::Iq4Xs, const LaneFields<Format>& fields) {
  const I32 subscale = I32(widen(fields.half()) << (24 - lane_numbers() % 2 * 8)) >> 24;
  const F32 scale = to_float(subscale) * fields.word_f16(0);
  return LaneFactors::symmetric(planar::Iq4::kCentre, scale, scale);
}

using F16Groups = planar::Int4Groups<DType::kF16>;

LANEWISE_INLINE LaneFactors lane_factors(F16Groups, const LaneFields<F16Groups>& fields) {
  const I32 zero = I32(fields.word() >> (fields.first + lane_numbers()) % 8 * 4 & 15);
  const F32 scale = from_f16(fields.half());
  return {to_float(zero), {scale, scale}, -F32{}};
}

LANEWISE_INLINE LaneFactors lane_factors(planar::Nvfp4, const LaneFields<planar::Nvfp4>& fields) {
  using I16 = int16_t __attribute__((vector_size(2 * kLanes)));
  const U16 half = fields.half();
  const F32 factor = F32(fields.word());
  return LaneFactors::symmetric(planar::E2m1::kCentre,
                                from_f16(U16(I16(half << 8) >> 1) & 0xBF80) * 128.0f * factor,
                                from_f16(U16(I16(half) >> 1) & 0xBF80) * 128.0f * factor);
}

// How many units share their factors, as a power of two.
template <class Format>
LANEWISE_INLINE int group_shift(const planar::Layout& layout) {
  return Format::kMaxGroupShift == 0 ? 0 : layout.group_shift;
}

// Of a row's kLanes groups from `first`, which is a multiple of kLanes. Past the row's end they are padding.
template <class Format>
LANEWISE_INLINE LaneFactors factors_from(const planar::Layout& layout, const uint8_t* scales, int first) {
  const int groups = ((layout.units - 1) >> group_shift<Format>(layout)) + 1;
  if constexpr (planar::kHasHalfBlocks<Format>) {
    using Halved = planar::HalfBlocks<Format>;
    if (1 << layout.word_shift == Halved::kWordUnits)
      return lane_factors(Format{}, LaneFields<Halved>{scales, scales + layout.halves_start, first, groups});
  }
  return lane_factors(Format{}, LaneFields<Format>{scales, scales + layout.halves_start, first, groups});
}

template <class Format>
LANEWISE_INLINE void prefetch_factors(const planar::Layout& layout, uintptr_t scales, uint32_t group) {
  if constexpr (Format::kWordUnits > 0) prefetch(scales + group / Format::kWordUnits * 4);
  if constexpr (Format::kHalfUnits > 0)
    prefetch(scales + layout.halves_start + group / Format::kHalfUnits * 2);
}

// The GEMVs take each code less the centre. This is the offset that then remains, in the formats that have
// one.
template <class Codes>
LANEWISE_INLINE F32 centred_offset(const LaneFactors& factors) {
  return (float{Codes::kCentre} - factors.zero) * factors.scales[0] + factors.offset;
}

template <class Format>
inline constexpr bool kHasOffsets =
    Format::Codes::kHasOffset && !std::is_base_of_v<planar::Scaled<typename Format::Codes>, Format>;
