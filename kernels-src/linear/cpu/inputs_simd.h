// Which of the CPU's faster kernels a tile's inputs allow.

// Whether every input is zero, or at least 2^-100 and below 2^64. The bf16 dot product might flush a smaller
// one to zero where a large weight makes it matter, and some decoders need room to rescale them.
__attribute__((noinline)) inline bool is_ordinary(GatheredRows x) {
  U32 smallest = ~U32{}, largest{};
  for (int row = 0; row < x.count; ++row) {
    for (int at = 0; at < x.length; at += kLanes) {
      const U32 bits = U32(magnitude_of(x.load(row, at)));
      smallest = bits - 1 < smallest ? bits - 1 : smallest;  // 0 wraps.
      largest = larger(largest, bits);
    }
  }
  return ~largest_lane(~smallest) >= bit_cast<uint32_t>(0x1p-100f) &&
         largest_lane(largest) < bit_cast<uint32_t>(0x1p64f);
}

inline bool has_pairs(GatheredRows x) {
  return kHasPairDot && x.dtype == DType::kBF16 && has_fast_pair_dot();
}
inline bool prefers_pairs(GatheredRows x) { return has_pairs(x) && is_ordinary(x); }
