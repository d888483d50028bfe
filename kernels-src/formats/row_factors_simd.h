// Turns a planar row's scales into floats, ahead of the CPU's GEMV, whose kernels then know only the codes.

// For some units of a row, and finite padding up to a whole vector: weight = code_value * scale + offset.
struct alignas(kCacheLineBytes) RowFactors {
  static constexpr int kUnits = 256, kPitch = kUnits + kMaxLanes;

  float scales[2][kPitch], offsets[kPitch];
};

// `first` is a multiple of 128, so that it starts a vector of groups. It prefetches the same part of
// the row that is `ahead` bytes on.
template <class Format>
void read_factors(const planar::Layout& shared_layout, const uint8_t* scales, int first, int count,
                  int64_t ahead, RowFactors& factors) {
  const planar::Layout layout = shared_layout;  // A copy, which the stores cannot change.
  const int shift = group_shift<Format>(layout);
  RowFactors groups;
  RowFactors& out = shift == 0 ? factors : groups;
  for (int i = 0; i << shift < count; i += kLanes) {
    const int group = (first >> shift) + i;
    prefetch_factors<Format>(layout, address_of(scales, ahead), group);
    const LaneFactors lanes = factors_from<Format>(layout, scales, group);
    for (int h = 0; h < Format::Codes::kScales; ++h) store(out.scales[h] + i, lanes.scales[h]);
    if constexpr (kHasOffsets<Format>) store(out.offsets + i, centred_offset<typename Format::Codes>(lanes));
  }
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
  void (*read)(const planar::Layout&, const uint8_t*, int, int, int64_t, RowFactors&);
  bool has_offsets;
};

inline FactorReader factor_reader(int format) {
  FactorReader reader{};
  planar::with_format(
      format, [&](auto type) { reader = {read_factors<decltype(type)>, kHasOffsets<decltype(type)>}; });
  return reader;
}
