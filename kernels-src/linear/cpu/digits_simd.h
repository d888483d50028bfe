// AVX2's GEMV for one row of 16-bit inputs, in integers. Turning each weight into a float costs more than
// multiplying it by three bytes, so the inputs are written as digits instead. Nothing is rounded.
//
// A term covers eight units, one to a lane. It holds each input as step * (d2 * 254^2 + d1 * 254 + d0), where
// the step is a power of two for each unit. That is exact for a bf16 input down to 2^-14 of its unit's
// largest. Whatever remains goes into a further term for the same units.

#if defined(LANEWISE_COMPILING_AVX2)

inline constexpr int kDigits = 3, kBase = 254;
// Each term takes 22 bits or more off what remains, and ordinary inputs span 2^-107 to 2^64.
inline constexpr int kMaxTerms = 8;

struct Term {
  U32 digits[8][kDigits];     // To match each of the words that word_of gives.
  Sums16 starts[2][kDigits];  // Codes are multiplied unsigned. These take their bias back out.
  F32 step;
  F32 group_sums;   // Of the inputs, for the offsets. In a format without groups, each unit is one.
  U32 group_lanes;  // Where each unit's group is, among the eight from first_group.
  int first_unit, first_group;
};

// What the terms must know of a format.
struct TermLayout {
  bool is_interleaved, has_groups;
  int scales, bias, group_shift;
};

// Four weights of each unit, as bytes that are kReach too large. Words 0 to 3 are a unit's first half.
template <class Codes>
LANEWISE_INLINE U32 word_of(const U32 (&low)[4], const U32 (&high)[4], int i) {
  constexpr int kLow = Codes::kLowWords, kHigh = Codes::kHighWords;
  constexpr uint32_t kLowMask = planar::kEachByte * ((1 << kLow) - 1);
  U32 word =
      (planar::kIsInterleaved<Codes> ? low[i / 2] >> i % 2 * 4 : low[i % kLow] >> i / kLow * kLow) & kLowMask;
  if constexpr (kHigh > 0) {
    const int right = i / kHigh * kHigh - kLow;
    word |= (right < 0 ? high[i % kHigh] << -right : high[i % kHigh] >> right) &
            planar::kEachByte * ((1 << kHigh) - 1) << kLow;
  }
  if constexpr (Codes::kHasTable)
    return look_up_bytes(planar::kBiasedValues<Codes, planar::kReach<Codes>>.entries, word);
  return word;
}

// Moves as much of `inputs` into the term as it can hold, and returns whether any remains.
inline bool fill_term(F32 (&inputs)[kUnitWeights], const TermLayout& layout, Term& term) {
  F32 largest{};
  for (const F32& input : inputs) largest = larger(largest, magnitude_of(input));
  // With 3% to spare, the first digit is at most 127. No ordinary input has a bit below 2^-107.
  term.step = larger(F32(U32(largest * 1.03f) & 0x7F800000), splat(0x1p-85f)) * 0x1p-22f;
  const F32 places[kDigits] = {term.step, term.step * float{kBase}, term.step * float{kBase * kBase}};
  const F32 inverses[kDigits] = {1.0f / places[0], 1.0f / places[1], 1.0f / places[2]};
  std::memset(term.starts, 0, sizeof term.starts);
  U32 remains{};
  for (int i = 0; i < 8; ++i) {
    U32 digits[kDigits] = {};
    LANEWISE_UNROLL
    for (int byte = 0; byte < 4; ++byte) {
      F32& input = inputs[layout.is_interleaved ? i / 2 * 8 + 2 * byte + i % 2 : 4 * i + byte];
      LANEWISE_UNROLL
      for (int d = kDigits - 1; d >= 0; --d) {
        constexpr float kRounder = 0x1.8p23f;  // Adding it rounds, and leaves the digit in the low byte.
        const F32 digit = fused_mul_add(input, inverses[d], splat(kRounder));
        input = fused_mul_add(kRounder - digit, places[d], input);
        digits[d] |= (U32(digit) & 0xFF) << 8 * byte;
      }
      remains |= U32(input);
    }
    LANEWISE_UNROLL
    for (int d = 0; d < kDigits; ++d) {
      term.digits[i][d] = digits[d];
      term.starts[i * layout.scales / 8][d] -=
          add_byte_products(splat(layout.bias * planar::kEachByte), digits[d], Sums16{});
    }
  }
  return lane_bits(remains << 1 != 0) != 0;
}

// Writes the terms for units [begin, end) of x, and returns their end.
inline Term* write_terms(GatheredRows x, int begin, int end, const TermLayout& layout, Term* terms) {
  for (int done = begin; done < end; done += kLanes) {
    // The last term steps back so as not to read past the row, and has zeros for the units that are done.
    const int first = lesser(done, end - kLanes);
    F32 inputs[kUnitWeights], unit_sums{};
    for (int i = 0; i < kUnitWeights; i += kLanes) {
      F32 square[kLanes];
      LANEWISE_UNROLL
      for (int lane = 0; lane < kLanes; ++lane) {
        const int unit = first + kTransposedOrder[lane];
        square[lane] = unit < done ? F32{} : load_floats(x.dtype, x.pointers[0], unit * kUnitWeights + i);
      }
      transpose(square);
      for (int j = 0; j < kLanes; ++j) unit_sums += inputs[i + j] = square[j];
    }
    const int shift = layout.group_shift;
    const int group = layout.has_groups ? done >> shift & -kLanes : first;
    const U32 lanes = (((first + load<U32>(kTransposedOrder)) >> shift) - group) % kLanes;
    F32 group_sums{};
    for (int lane = 0; lane < kLanes; ++lane) group_sums[lanes[lane]] += unit_sums[lane];
    for (int count = 0; count < kMaxTerms; ++count) {
      terms->first_unit = first, terms->first_group = group, terms->group_lanes = lanes;
      terms->group_sums = count == 0 ? group_sums : F32{};
      if (!fill_term(inputs, layout, *terms++)) break;
    }
  }
  return terms;
}

template <class Format>
LANEWISE_INLINE LaneFactors term_factors(Format, const planar::Layout& layout, const uint8_t* scales,
                                         int first, int64_t ahead) {
  prefetch_factors<Format>(layout, address_of(scales, ahead), first);
  if constexpr (Format::kMaxGroupShift > 0) return factors_from<Format>(layout, scales, first);
  return lane_factors(Format{},
                      LaneFields<Format>{scales, scales + layout.halves_start, first, first + kLanes});
}

// MXFP4 is read as if it were planar.
struct Mxfp4Format : planar::FormatDefaults {
  struct Codes : planar::E2m1 {
    static constexpr int kScales = 1;
  };
};

LANEWISE_INLINE LaneFactors term_factors(Mxfp4Format, const planar::Layout&, const uint8_t* scales, int first,
                                         int64_t ahead) {
  prefetch(address_of(scales, ahead + first));
  // Byte 0 becomes 2^-127, and byte 255 infinity, which times 0 is NaN. E2m1's table holds doubled values.
  const F32 power = F32(larger(I32(load_bytes(scales + first) << 23), I32(splat(0x00400000u))));
  const F32 scale = mul_add(power, F32{}, power * 0.5f);
  return LaneFactors::symmetric(planar::E2m1::kCentre, scale, scale);
}

struct WeightRowPair {
  const uint8_t *codes[kWeightRowsTogether], *scales[kWeightRowsTogether];
  int64_t codes_ahead, scales_ahead;  // How far to prefetch.
};

// Of one half of the units, or of both if they share a scale. The rows share each load of digits.
template <class Codes>
LANEWISE_INLINE void dot_term(const Term& term, int half, const U32 (*low)[4], const U32 (*high)[4],
                              F32* dots) {
  Sums16 sums[kWeightRowsTogether][kDigits];
  LANEWISE_UNROLL
  for (int i = 0; i < kWeightRowsTogether * kDigits; ++i)
    sums[i / kDigits][i % kDigits] = term.starts[half][i % kDigits];
  LANEWISE_UNROLL
  for (int turn = 0; turn < 8 / Codes::kScales; ++turn) {
    // In this order, each register of codes is soon free.
    const int i =
        Codes::kScales == 2 || planar::kIsInterleaved<Codes> ? 4 * half + turn : turn / 2 + turn % 2 * 4;
    const U32 words[] = {word_of<Codes>(low[0], high[0], i), word_of<Codes>(low[1], high[1], i)};
    LANEWISE_UNROLL
    for (int d = 0; d < kDigits; ++d) {
      LANEWISE_UNROLL
      for (int l = 0; l < kWeightRowsTogether; ++l)
        sums[l][d] = add_byte_products(words[l], term.digits[i][d], sums[l][d]);
    }
  }
  LANEWISE_UNROLL
  for (int l = 0; l < kWeightRowsTogether; ++l) {
    const F32 lower = to_float(add_pairs(sums[l][0], 1) + add_pairs(sums[l][1], kBase));
    dots[l] = mul_add(to_float(add_pairs(sums[l][2], 1)), splat(float{kBase * kBase}), lower) * term.step;
  }
}

// Unlike the float GEMV, this is compiled for each format: it is small, and a pass over the scales would add
// a tenth to its time.
template <class Format>
void dot_terms(const Term* term, const Term* end, const planar::Layout& layout, const WeightRowPair& rows,
               float (&out)[kWeightRowsTogether]) {
  using Codes = typename Format::Codes;
  constexpr int kLowBytes = 4 * Codes::kLowWords, kHighBytes = 4 * Codes::kHighWords;
  F32 totals[kWeightRowsTogether] = {};
  for (; term != end; ++term) {
    const int64_t unit = term->first_unit;
    U32 low[kWeightRowsTogether][4], high[kWeightRowsTogether][4];
    LANEWISE_UNROLL
    for (int l = 0; l < kWeightRowsTogether; ++l) {
      const uint8_t* first = rows.codes[l] + unit * kLowBytes;
      const uint8_t* second = rows.codes[l] + layout.high_start + unit * kHighBytes;
      prefetch(address_of(first, rows.codes_ahead), kLanes * kLowBytes);
      prefetch(address_of(second, rows.codes_ahead), kLanes * kHighBytes);
      load_transposed<Codes::kLowWords>(first, low[l]);
      load_transposed<Codes::kHighWords>(second, high[l]);
    }
    F32 dots[Codes::kScales][kWeightRowsTogether];
    LANEWISE_UNROLL
    for (int half = 0; half < Codes::kScales; ++half) dot_term<Codes>(*term, half, low, high, dots[half]);
    LANEWISE_UNROLL
    for (int l = 0; l < kWeightRowsTogether; ++l) {
      const LaneFactors factors =
          term_factors(Format{}, layout, rows.scales[l], term->first_group, rows.scales_ahead);
      if constexpr (kHasOffsets<Format>)
        totals[l] = mul_add(centred_offset<Codes>(factors), term->group_sums, totals[l]);
      LANEWISE_UNROLL
      for (int half = 0; half < Codes::kScales; ++half)
        totals[l] = mul_add(dots[half][l], pick_lanes(factors.scales[half], term->group_lanes), totals[l]);
    }
  }
  for (int l = 0; l < kWeightRowsTogether; ++l) out[l] = sum_of_lanes(totals[l]);
}

struct DigitKernel {
  decltype(&dot_terms<Mxfp4Format>) dot = nullptr;
  TermLayout layout = {};

  template <class Format>
  static DigitKernel of(int group_shift) {
    using Codes = typename Format::Codes;
    // A 16-bit sum must hold 8 products for each half unit.
    if constexpr (planar::kReach<Codes> * 127 * 16 / Codes::kScales < 1 << 15) {
      return {dot_terms<Format>,
              {planar::kIsInterleaved<Codes>, Format::kMaxGroupShift > 0, Codes::kScales,
               planar::kReach<Codes>, group_shift}};
    } else {
      return {};
    }
  }
};

// Returns false, having done nothing, if the call is not for this kernel. More rows would share the cost of
// making floats, and an f32 input would always take two terms.
inline bool try_digit_gemv(const Matrices& matrix, GatheredRows x, const Tile& tile, ProductBuffers& buffers,
                           float* sums) {
  if (x.count > 1 || x.dtype == DType::kF32 || x.length < kLanes * kUnitWeights || !matrix.is_k_major)
    return false;
  DigitKernel kernel;
  if (matrix.encoding == Encoding::kMxfp4) kernel = DigitKernel::of<Mxfp4Format>(0);
  if (matrix.encoding == Encoding::kPlanar) {
    planar::with_format(matrix.planar.format, [&](auto format) {
      using Format = decltype(format);
      kernel = DigitKernel::of<Format>(matrix.planar.group_shift);
      if constexpr (planar::kHasHalfBlocks<Format>) {
        using Halved = planar::HalfBlocks<Format>;
        if (1 << matrix.planar.word_shift == Halved::kWordUnits) kernel = DigitKernel::of<Halved>(0);
      }
    });
  }
  if (!kernel.dot || !is_ordinary(x)) return false;

  constexpr int kPassK = 4096;  // Its terms stay in L1.
  static_assert(kPassK / kUnitWeights / kLanes * kMaxTerms * sizeof(Term) <= sizeof buffers.rows);
  Term* const terms = reinterpret_cast<Term*>(buffers.rows);
  const int half = ceil_div(tile.columns, kWeightRowsTogether),
            rows_ahead = rows_to_prefetch(matrix.row_stride);
  WeightRowPair rows{{}, {}, rows_ahead * matrix.row_stride, rows_ahead * matrix.scale_row_stride};
  std::fill_n(sums, kWeightRowsTogether * half, 0.0f);
  for (int begin = 0; begin < x.length; begin += kPassK) {
    const int end = lesser(begin + kPassK, x.length);
    const Term* const last = write_terms(x, begin / kUnitWeights, end / kUnitWeights, kernel.layout, terms);
    for (int column = 0; column < half; ++column) {
      for (int l = 0; l < kWeightRowsTogether; ++l) {
        rows.codes[l] = matrix.data + weight_row(tile, column, l) * matrix.row_stride;
        rows.scales[l] = matrix.scales + weight_row(tile, column, l) * matrix.scale_row_stride;
      }
      float dots[kWeightRowsTogether];
      kernel.dot(terms, last, matrix.planar, rows, dots);
      for (int l = 0; l < kWeightRowsTogether; ++l) sums[column + l * half] += dots[l];
    }
  }
  return true;
}

#else

inline bool try_digit_gemv(const Matrices&, GatheredRows, const Tile&, ProductBuffers&, float*) {
  return false;
}

#endif
