// The sum of squares of part of a tensor. Compiled once for each instruction set.

// Squares of f32 values are exact in f64, and element i always joins sum i % 16, whatever the vectors' width.
inline double sum_of_squares(const Floats values, int64_t begin, int64_t end) {
  constexpr int kSums = 16, kBytesAhead = 2048;
  using F64 = double __attribute__((vector_size(8 * kLanes)));
  F64 sums[kSums / kLanes] = {};
  for (int64_t at = begin; at < end; at += kSums) {
    prefetch(address_of(values.data, at * size_of(values.dtype) + kBytesAhead));
    LANEWISE_UNROLL
    for (int i = 0; i < kSums / kLanes; ++i) {
      const F64 x =
          __builtin_convertvector(load_floats(values.dtype, values.data, at + i * kLanes, end), F64);
      sums[i] += x * x;
    }
  }
  double total = 0;
  for (int i = 0; i < kSums; ++i) total += sums[i / kLanes][i % kLanes];
  return total;
}
