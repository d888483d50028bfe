// Decodes units of a planar weight to floats, in order, for the CPU's GEMM and dequantizer.

using planar::kUnitWeights;

// Half `half` of kLanes / 4 units' fields, from a plane of kWords words a unit, moved to bit kTo of each
// byte.
template <int kWords, int kTo>
LANEWISE_INLINE U32 plane_fields(const uint8_t* from, int half) {
  U32 words;
  if constexpr (kWords == 4) {
    words = load<U32>(from);
  } else {
    words = spread_words<kWords>(from) >> (lane_numbers() % 4 / kWords * kWords);
  }
  return (half == 0 ? words << kTo : words >> (4 - kTo)) & planar::kEachByte * ((1 << kWords) - 1) << kTo;
}

// The codes of kLanes / 4 units, a byte each. Quad q of halves[h] is half h of unit q.
struct UnitHalves {
  U32 halves[2];
};

template <class Codes>
LANEWISE_INLINE UnitHalves load_halves(const uint8_t* low, const uint8_t* high) {
  constexpr int kLow = Codes::kLowWords, kHigh = Codes::kHighWords;
  if constexpr (kLow + kHigh == 8) {
    return {{load<U32>(low), load<U32>(high)}};
  } else {
    U32 first = plane_fields<kLow, 0>(low, 0), second = plane_fields<kLow, 0>(low, 1);
    if constexpr (kHigh > 0) {
      first |= plane_fields<kHigh, kLow>(high, 0);
      second |= plane_fields<kHigh, kLow>(high, 1);
    }
    if constexpr (planar::kIsInterleaved<Codes>)
      return {
          {interleave_bytes<0>(first, second, EachByte{}), interleave_bytes<1>(first, second, EachByte{})}};
    return {{first, second}};
  }
}

// Codes::unpack for kLanes / 4 units, or for as many as the row has left.
template <class Codes>
LANEWISE_INLINE UnitHalves unpack_units(const planar::Layout& layout, const uint8_t* codes, int first) {
  constexpr int kLowBytes = 4 * Codes::kLowWords, kHighBytes = 4 * Codes::kHighWords;
  const uint8_t *low = codes + first * kLowBytes, *high = codes + layout.high_start + first * kHighBytes;
  U32 padded[2];
  if (const int left = layout.units - first; __builtin_expect(left < kLanes / 4, 0)) {
    padded[0] = load_first(low, left * kLowBytes), low = reinterpret_cast<const uint8_t*>(&padded[0]);
    padded[1] = load_first(high, left * kHighBytes), high = reinterpret_cast<const uint8_t*>(&padded[1]);
  }
  UnitHalves bytes = load_halves<Codes>(low, high);
  if constexpr (Codes::kHasTable) {
    for (U32& half : bytes.halves)
      half = look_up_bytes(planar::kBiasedValues<Codes, Codes::kCentre>.entries, half);
  }
  return bytes;
}

// Writes the weights of `count` units of a row.
template <class Format>
void decode_units(const planar::Layout& shared_layout, const uint8_t* codes, const uint8_t* scales, int first,
                  int count, float* weights) {
  using Codes = typename Format::Codes;
  const planar::Layout layout = shared_layout;  // A copy, which the stores cannot change.
  const int shift = group_shift<Format>(layout), end = first + count;
  while (first < end) {
    const int first_group = first >> shift & -kLanes, stop = lesser(end, (first_group + kLanes) << shift);
    const LaneFactors factors = factors_from<Format>(layout, scales, first_group);
    while (first < stop) {
      const UnitHalves bytes = unpack_units<Codes>(layout, codes, first);
      LANEWISE_UNROLL
      for (int q = 0; q < kLanes / 4; ++q) {
        if (first == stop) break;
        const int lane = (first >> shift) - first_group;
        LANEWISE_UNROLL
        for (int i = 0; i < kUnitWeights; i += kLanes) {
          const uint8_t* from = reinterpret_cast<const uint8_t*>(&bytes.halves[i / 16]) + 16 * q + i % 16;
          const F32 value = to_float(I32(load_bytes(from))) - factors.zero[lane];
          const float scale = factors.scales[i / 16 % Codes::kScales][lane];
          store(weights + i, mul_add(value, splat(scale), splat(factors.offset[lane])));
        }
        ++first, weights += kUnitWeights;
      }
    }
  }
}

using DecodeUnits = void (*)(const planar::Layout&, const uint8_t*, const uint8_t*, int, int, float*);

inline DecodeUnits unit_decoder(int format) {
  DecodeUnits decode = nullptr;
  planar::with_format(format, [&](auto type) { decode = decode_units<decltype(type)>; });
  return decode;
}
