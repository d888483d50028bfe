// Matrices as lines of floats. A Lines type has load(line, at), which gives the kLanes values from `at`, with
// zeros past the end of the line.

template <DType kDType>
struct DenseLines {
  const uint8_t* data;
  int64_t stride;  // In bytes.
  int length;

  LANEWISE_INLINE F32 load(int line, int at) const {
    return load_floats(kDType, data + line * stride, at, length);
  }

  LANEWISE_INLINE void prefetch_values(int line, int at, int count) const {
    prefetch(data, line * stride + at * size_of(kDType), count * size_of(kDType));
  }
};

// Lines that lie anywhere: the tokens of one expert, or the queries of one KV head.
struct GatheredLines {
  const void* const* lines;
  int count;
  DType dtype;
  int length;

  LANEWISE_INLINE F32 load(int line, int at) const { return load_floats(dtype, lines[line], at, length); }
};

// sums[r][j] += weights[r][i] * lines[first_line + i][first + j], summed over i < count, for j < width
// rounded up to whole vectors. It serves a few rows, and reads each line once.
template <class Lines>
void add_weighted_lines(Lines lines, int first_line, int count, int first, int width, const float* weights,
                        int weight_stride, int rows, float* sums, int sum_stride) {
  constexpr int kGroup = 8, kLinesAhead = 2 * kGroup;
  int i = 0;
  for (; i + kGroup <= count; i += kGroup) {
    for (int g = 0; g < kGroup; ++g) lines.prefetch_values(first_line + i + g + kLinesAhead, first, width);
    for (int j = 0; j < width; j += kLanes) {
      F32 values[kGroup];
      LANEWISE_UNROLL
      for (int g = 0; g < kGroup; ++g) values[g] = lines.load(first_line + i + g, first + j);
      for (int r = 0; r < rows; ++r) {
        const float* weight = weights + r * weight_stride + i;
        F32 sum = weight[0] * values[0];
        LANEWISE_UNROLL
        for (int g = 1; g < kGroup; ++g) sum = mul_add(splat(weight[g]), values[g], sum);
        store(sums + r * sum_stride + j, load(sums + r * sum_stride + j) + sum);
      }
    }
  }
  for (; i < count; ++i) {
    for (int j = 0; j < width; j += kLanes) {
      const F32 values = lines.load(first_line + i, first + j);
      for (int r = 0; r < rows; ++r) {
        float* sum = sums + r * sum_stride + j;
        store(sum, mul_add(splat(weights[r * weight_stride + i]), values, load(sum)));
      }
    }
  }
}
