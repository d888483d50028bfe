// The passes that rows.h declares. Compiled once for each instruction set.

inline void widen_row(Floats from, int count, float* to) {
  for (int i = 0; i < count; i += kLanes) {
    store_floats(DType::kF32, to, i, count, load_floats(from.dtype, from.data, i, count));
  }
}

inline void narrow_row(const float* from, int count, DType dtype, void* to) {
  for (int i = 0; i < count; i += kLanes) {
    store_floats(dtype, to, i, count, load_floats(DType::kF32, from, i, count));
  }
}

inline void add_row(Floats terms, float factor, int count, float* sums) {
  for (int i = 0; i < count; i += kLanes) {
    const F32 term = load_floats(terms.dtype, terms.data, i, count);
    const F32 sum = load_floats(DType::kF32, sums, i, count);
    store_floats(DType::kF32, sums, i, count, mul_add(splat(factor), term, sum));
  }
}
