// Turns a planar row's scales into floats, ahead of the CPU's GEMV, whose kernels then know only the codes.

// For some units of a row, and finite padding up to a whole vector: weight = code_value * scale + offset.
struct alignas(kCacheLineBytes) RowFactors {
  static constexpr int kUnits = 256, kPitch = kUnits + kMaxLanes;

  float scales[2][kPitch], offsets[kPitch];
};

// The words and halves of kLanes units, one to a lane. In a format with groups, these stand for the units.
template <class Format>
struct LaneFields {
  const uint8_t *words, *halves;
  int first, end;  // `first` is a multiple of kLanes, and `end` the row's.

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
  F32 scales[2], offset;
};

// Any format's, through its own `factors`. The overloads below only save time, chiefly on f16 values.
template <class Format>
LANEWISE_INLINE LaneFactors lane_factors(planar::FormatDefaults, const LaneFields<Format>& fields) {
  uint32_t words[kLanes], halves[kLanes];
  store(words, fields.word());
  store(halves, widen(fields.half()));
  float scales[2][kLanes], offsets[kLanes];
  _Pragma("GCC unroll 1")  // Leaves a loop to vectorize.
      for (int lane = 0; lane < kLanes; ++lane) {
    const planar::Factors factors = Format::factors({{}, {}, words[lane], halves[lane]}, fields.first + lane);
    scales[0][lane] = factors.scales[0], scales[1][lane] = factors.scales[1];
    offsets[lane] = (Format::Codes::kCentre - factors.zero) * factors.scales[0] + factors.offset;
  }
  return {{load(scales[0]), load(scales[1])}, load(offsets)};
}

template <class Codes, class Format>
LANEWISE_INLINE LaneFactors lane_factors(planar::Scaled<Codes>, const LaneFields<Format>& fields) {
  const F32 scale = from_f16(fields.half());
  return {{scale, scale}, F32{}};
}

template <class Codes, class Format>
LANEWISE_INLINE LaneFactors lane_factors(planar::SignedSubscales<Codes>, const LaneFields<Format>& fields) {
  const U32 half = widen(fields.half());
  const F32 factor = fields.word_f16(0) * 0x1p-24f;
  return {{to_float(I32(top_byte(half, 0))) * factor, to_float(I32(top_byte(half, 1))) * factor}, F32{}};
}

template <class Codes, class Format>
LANEWISE_INLINE LaneFactors lane_factors(planar::SubscalesAndMinimums<Codes>,
                                         const LaneFields<Format>& fields) {
  const I32 half = I32(widen(fields.half()));
  const F32 scale = to_float(half & 0xFF) * fields.word_f16(0);
  return {{scale, scale}, scale * float{Codes::kCentre} - to_float(half >> 8) * fields.word_f16(1)};
}

template <class Codes, class Format>
LANEWISE_INLINE LaneFactors lane_factors(planar::ScaledWithOffset<Codes>, const LaneFields<Format>& fields) {
  const U32 word = fields.word();
  const F32 scale = from_f16(narrow(word & 0xFFFF));
  return {{scale, scale}, scale * float{Codes::kCentre} + from_f16(narrow(word >> 16))};
}

LANEWISE_INLINE LaneFactors lane_factors(planar::Iq4Xs, const LaneFields<planar::Iq4Xs>& fields) {
  const I32 subscale = I32(widen(fields.half()) << (24 - lane_numbers() % 2 * 8)) >> 24;
  const F32 scale = to_float(subscale) * fields.word_f16(0);
  return {{scale, scale}, F32{}};
}

using F16Groups = planar::Int4Groups<DType::kF16>;

LANEWISE_INLINE LaneFactors lane_factors(F16Groups, const LaneFields<F16Groups>& fields) {
  const I32 zero = I32(fields.word() >> (fields.first + lane_numbers()) % 8 * 4 & 15);
  const F32 scale = from_f16(fields.half());
  return {{scale, scale}, to_float(planar::Int4::kCentre - zero) * scale};
}

LANEWISE_INLINE LaneFactors lane_factors(planar::Nvfp4, const LaneFields<planar::Nvfp4>& fields) {
  using I16 = int16_t __attribute__((vector_size(2 * kLanes)));
  const U16 half = fields.half();
  const F32 factor = F32(fields.word());
  return {{from_f16(U16(I16(half << 8) >> 1) & 0xBF80) * 128.0f * factor,
           from_f16(U16(I16(half) >> 1) & 0xBF80) * 128.0f * factor},
          F32{}};
}

template <class Format>
inline constexpr bool kHasOffsets =
    Format::Codes::kHasOffset && !std::is_base_of_v<planar::Scaled<typename Format::Codes>, Format>;

// `first` and `end` count groups where the format has them.
template <class Format>
LANEWISE_INLINE void store_factors(LaneFields<Format> fields, int end, RowFactors& factors) {
  for (int i = 0; fields.first < end; fields.first += kLanes, i += kLanes) {
    const LaneFactors lanes = lane_factors(Format{}, fields);
    for (int h = 0; h < Format::Codes::kScales; ++h) store(factors.scales[h] + i, lanes.scales[h]);
    if constexpr (kHasOffsets<Format>) store(factors.offsets + i, lanes.offset);
  }
}

// `first` is a multiple of 128, so that it starts a vector of groups.
template <class Format>
void read_factors(const planar::Layout& layout, const uint8_t* scales, int first, int count,
                  RowFactors& factors) {
  const int shift = Format::kMaxGroupShift == 0 ? 0 : layout.group_shift, round = (1 << shift) - 1;
  const LaneFields<Format> fields{scales, scales + layout.halves_start, first >> shift,
                                  (layout.units + round) >> shift};
  RowFactors groups;
  store_factors(fields, (first + count + round) >> shift, shift == 0 ? factors : groups);
  if constexpr (Format::kMaxGroupShift > 0) {
    static_assert(Format::kMaxGroupShift <= 3 && Format::Codes::kScales == 1 && kHasOffsets<Format>);
    // Each group writes eight units, and the next one overwrites those that are too many.
    for (int group = 0; shift > 0 && group << shift < round_up(count, kLanes); ++group) {
      std::fill_n(factors.scales[0] + (group << shift), 8, groups.scales[0][group]);
      std::fill_n(factors.offsets + (group << shift), 8, groups.offsets[group]);
    }
  }
}

struct FactorReader {
  void (*read)(const planar::Layout&, const uint8_t*, int, int, RowFactors&);
  bool has_offsets;
};

inline FactorReader factor_reader(int format) {
  FactorReader reader{};
  planar::with_format(
      format, [&](auto type) { reader = {read_factors<decltype(type)>, kHasOffsets<decltype(type)>}; });
  return reader;
}
