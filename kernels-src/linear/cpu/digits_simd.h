// AVX2's GEMV for one row of 16-bit inputs, in integers. Turning each weight into a float costs more than
// multiplying it by three bytes, so the inputs are written as digits instead. Nothing is rounded.
//
// A term covers eight units, one to a lane. It holds each input as step * (d2 * 254^2 + d1 * 254 + d0), where
// the step is a power of two for each unit. That is exact for a bf16 input down to 2^-14 of its unit's
// largest. Whatever remains goes into a further term for the same units.

// The most products that a 16-bit lane adds up are a half unit's 8, or a unit's 16.
template <class Codes>
inline constexpr bool kTakesDigits =
    kLanes == 8 && planar::kReach<Codes> * 127 * 16 / Codes::kScales < 1 << 15;

template <class Codes, class Weights>
void gemv_digits(const Weights& weights, GatheredRows x, const Tile& tile, ProductBuffers& buffers,
                 float* sums);

#if defined(LANEWISE_COMPILING_AVX2)

inline constexpr int kDigits = 3, kBase = 254;

struct Term {
  U32 digits[8][kDigits];     // To match each of the words that word_of gives.
  Sums16 starts[2][kDigits];  // Codes are multiplied unsigned. These take their bias back out.
  F32 step;
  int unit;  // The first.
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

struct DigitOrder {
  bool is_interleaved;
  int scales, bias;
};

// Moves as much of `inputs` into the term as it can hold, and returns whether any remains.
inline bool fill_term(F32 (&inputs)[kUnitWeights], DigitOrder order, Term& term) {
  F32 largest{};
  for (const F32& input : inputs) largest = larger(largest, magnitude_of(input));
  // With 3% to spare, the first digit is at most 127. No input that comes here has a bit below 2^-107.
  term.step = larger(F32(U32(largest * 1.03f) & 0x7F800000), splat(0x1p-85f)) * 0x1p-22f;
  const F32 places[kDigits] = {term.step, term.step * float{kBase}, term.step * float{kBase * kBase}};
  const F32 inverses[kDigits] = {1.0f / places[0], 1.0f / places[1], 1.0f / places[2]};
  std::memset(term.starts, 0, sizeof term.starts);
  U32 remains{};
  for (int i = 0; i < 8; ++i) {
    U32 digits[kDigits] = {};
    LANEWISE_UNROLL
    for (int byte = 0; byte < 4; ++byte) {
      F32& input = inputs[order.is_interleaved ? i / 2 * 8 + 2 * byte + i % 2 : 4 * i + byte];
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
      term.starts[i * order.scales / 8][d] -=
          add_byte_products(splat(order.bias * planar::kEachByte), digits[d], Sums16{});
    }
  }
  return lane_bits(remains << 1 != 0) != 0;
}

// Writes the terms for eight or more units of x, and returns their end.
__attribute__((noinline)) inline Term* write_terms(GatheredRows x, int begin, int units, DigitOrder order,
                                                   Term* terms) {
  for (int done = 0; done < units; done += kLanes) {
    // The last term steps back so as not to read past the row, and has zeros for the units that are done.
    const int first = lesser(done, units - kLanes);
    F32 inputs[kUnitWeights];
    for (int i = 0; i < kUnitWeights; i += kLanes) {
      F32 square[kLanes];
      LANEWISE_UNROLL
      for (int lane = 0; lane < kLanes; ++lane) {
        const int unit = first + kTransposedOrder[lane];
        square[lane] =
            unit < done ? F32{} : load_floats(x.dtype, x.pointers[0], begin + unit * kUnitWeights + i);
      }
      transpose(square);
      std::memcpy(inputs + i, square, sizeof square);
    }
    do {
      terms->unit = first;
    } while (fill_term(inputs, order, *terms++));
  }
  return terms;
}

template <class Codes>
LANEWISE_INLINE F32 add_term(const Term& term, const uint8_t* low_plane, int high_start, int64_t ahead,
                             const RowFactors& factors, F32 sum) {
  constexpr int kLowBytes = 4 * Codes::kLowWords, kHighBytes = 4 * Codes::kHighWords;
  const int64_t unit = term.unit;
  prefetch(address_of(low_plane, ahead + unit * kLowBytes), kLanes * kLowBytes);
  prefetch(address_of(low_plane, ahead + high_start + unit * kHighBytes), kLanes * kHighBytes);
  U32 low[4], high[4];
  load_transposed<Codes::kLowWords>(low_plane + unit * kLowBytes, low);
  load_transposed<Codes::kHighWords>(low_plane + high_start + unit * kHighBytes, high);
  LANEWISE_UNROLL
  for (int half = 0; half < Codes::kScales; ++half) {
    Sums16 dots[kDigits] = {term.starts[half][0], term.starts[half][1], term.starts[half][2]};
    LANEWISE_UNROLL
    for (int i = half * 8 / Codes::kScales; i < (half + 1) * 8 / Codes::kScales; ++i) {
      const U32 word = word_of<Codes>(low, high, i);
      LANEWISE_UNROLL
      for (int d = 0; d < kDigits; ++d) dots[d] = add_byte_products(word, term.digits[i][d], dots[d]);
    }
    const F32 lower = to_float(add_pairs(dots[0], 1) + add_pairs(dots[1], kBase));
    const F32 dot = mul_add(to_float(add_pairs(dots[2], 1)), splat(float{kBase * kBase}), lower);
    U32 scale;
    load_transposed<1>(factors.scales[half] + unit, &scale);
    sum = mul_add(dot * term.step, F32(scale), sum);
  }
  return sum;
}

// x has at least eight units, and is_ordinary.
template <class Codes, class Weights>
void gemv_digits(const Weights& weights, GatheredRows x, const Tile& tile, ProductBuffers& buffers,
                 float* sums) {
  // A pass's terms stay in L1. Each term takes 22 bits off what remains, so eight units need at most eight.
  constexpr int kPassK = 4096, kLastPassK = kPassK + 1024;
  static_assert(kLastPassK / kUnitWeights * sizeof(Term) <= sizeof buffers.rows);
  Term* const terms = reinterpret_cast<Term*>(buffers.rows);
  const int half = ceil_div(tile.columns, kWeightRowsTogether), rows_ahead = rows_to_prefetch(weights.stride);
  const int64_t ahead = rows_ahead * weights.stride;
  std::fill_n(sums, 2 * half, 0.0f);
  for (int begin = 0, end; begin < x.length; begin = end) {
    end = x.length - begin <= kLastPassK ? x.length : begin + kPassK;
    const int units = (end - begin) / kUnitWeights;
    const Term* const last = write_terms(
        x, begin, units, {planar::kIsInterleaved<Codes>, Codes::kScales, planar::kReach<Codes>}, terms);
    UnitSums unit_sums;
    if (weights.has_offsets()) unit_sums.fill(x, 0, begin, end);
    // From the start of this pass's part of the low plane.
    const int high_start = weights.high_start() + begin / 8 * (Codes::kHighWords - Codes::kLowWords);

    for (int column = 0; column < half; ++column) {
      RowFactors factors[kWeightRowsTogether];
      const uint8_t* planes[kWeightRowsTogether];
      F32 totals[kWeightRowsTogether] = {};
      LANEWISE_UNROLL
      for (int l = 0; l < kWeightRowsTogether; ++l) {
        const int row = weight_row(tile, column, l);
        planes[l] = weights.codes + row * weights.stride + begin / 8 * Codes::kLowWords;
        weights.read_factors(row, begin, end, rows_ahead, factors[l]);
      }
      if (weights.has_offsets()) unit_sums.add_offsets(factors, units, totals);
      for (const Term* term = terms; term != last; ++term) {
        LANEWISE_UNROLL
        for (int l = 0; l < kWeightRowsTogether; ++l) {
          totals[l] = add_term<Codes>(*term, planes[l], high_start, ahead, factors[l], totals[l]);
          keep_order();
        }
      }
      LANEWISE_UNROLL
      for (int l = 0; l < kWeightRowsTogether; ++l) sums[column + l * half] += sum_of_lanes(totals[l]);
    }
  }
}

#endif
