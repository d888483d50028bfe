// Matrices as lines of floats. A Lines type has block(line, at), which gives the 32 values from `at`, with
// zeros past the end of the line, and enqueue(line, at, count, queue), which asks for those values early.

inline constexpr int kBlockVectors = kBlockValues / kLanes;

struct Block {
  F32 vectors[kBlockVectors];
};

LANEWISE_INLINE Block load_block(DType dtype, const void* data, int at, int end) {
  Block block;
  if (__builtin_expect(at + kBlockValues <= end, 1)) {
    LANEWISE_UNROLL
    for (int v = 0; v < kBlockVectors; ++v)
      block.vectors[v] = load_floats(dtype, data, int64_t{at} + v * kLanes);
  } else {
    alignas(F32) uint8_t padded[sizeof(Block)];
    copy_padded(static_cast<const char*>(data) + at * size_of(dtype), (end - at) * size_of(dtype), padded,
                kBlockValues * size_of(dtype));
    LANEWISE_UNROLL
    for (int v = 0; v < kBlockVectors; ++v) block.vectors[v] = load_floats(dtype, padded, v * kLanes);
  }
  return block;
}

template <DType kDType>
struct DenseLines {
  const uint8_t* data;
  int64_t stride;  // In bytes.
  int length;

  LANEWISE_INLINE Block block(int line, int at) const {
    return load_block(kDType, data + line * stride, at, length);
  }

  LANEWISE_INLINE void enqueue(int line, int at, int count, PrefetchQueue& queue) const {
    queue.add(address_of(data, line * stride + at * size_of(kDType)), count * size_of(kDType));
  }
};

// Lines that lie anywhere, such as keys in the pages of a cache. The list must go on as far as is prefetched.
template <DType kDType>
struct ListedLines {
  const void* const* lines;
  int length;

  LANEWISE_INLINE Block block(int line, int at) const { return load_block(kDType, lines[line], at, length); }

  LANEWISE_INLINE void prefetch_block(int line, int at) const {
    prefetch(address_of(lines[line], at * size_of(kDType)), kBlockValues * size_of(kDType));
  }

  LANEWISE_INLINE void enqueue(int line, int at, int count, PrefetchQueue& queue) const {
    queue.add(address_of(lines[line], at * size_of(kDType)), count * size_of(kDType));
  }
};

// The small operand, whose dtype is not worth a kernel of its own: an expert's tokens, or a tile's queries.
struct GatheredLines {
  const void* const* lines;
  int count;
  DType dtype;
  int length;

  LANEWISE_INLINE F32 load(int line, int at) const { return load_floats(dtype, lines[line], at, length); }
};

// sums[r][j] += weights[r][i] * lines[first_line + i][first + j], summed over i < count, for r < rows and
// j < width rounded up to whole blocks.
struct WeightedSum {
  int first_line, count, first, width, rows;
  const float* weights;
  int weight_pitch;
  float* sums;
  int sum_pitch;
};

// Takes kRows rows at a time, and leaves the rest to smaller instances.
template <int kRows, class Lines>
void add_line_group(const Lines lines, WeightedSum sum, PrefetchQueue::Pending pending) {
  for (; sum.rows >= kRows; sum.rows -= kRows) {
    for (int j = 0; j < sum.width; j += kBlockValues) {
      F32 totals[kRows][kBlockVectors] = {};
      for (int i = 0; i < sum.count; ++i) {
        pending.issue();
        const Block block = lines.block(sum.first_line + i, sum.first + j);
        LANEWISE_UNROLL
        for (int r = 0; r < kRows; ++r) {
          const F32 weight = splat(sum.weights[r * sum.weight_pitch + i]);
          LANEWISE_UNROLL
          for (int v = 0; v < kBlockVectors; ++v)
            totals[r][v] = mul_add(weight, block.vectors[v], totals[r][v]);
        }
      }
      LANEWISE_UNROLL
      for (int i = 0; i < kRows * kBlockVectors; ++i) {
        float* to = sum.sums + i / kBlockVectors * sum.sum_pitch + j + i % kBlockVectors * kLanes;
        store(to, load(to) + totals[i / kBlockVectors][i % kBlockVectors]);
      }
    }
    sum.weights += kRows * sum.weight_pitch;
    sum.sums += kRows * sum.sum_pitch;
  }
  if constexpr (kRows > 1) {
    if (sum.rows > 0) return add_line_group<kRows / 2>(lines, sum, pending);
  }
  pending.issue_all();
}

// For a few rows. Lines go in groups that stay in L1, so each comes from memory once.
template <class Lines>
void add_weighted_lines(const Lines& lines, const WeightedSum& sum) {
  constexpr int kGroup = 16, kLinesAhead = 2 * kGroup;
  PrefetchQueue queue;
  for (int i = 0; i < sum.count; i += kGroup) {
    WeightedSum group = sum;
    group.first_line += i;
    group.count = lesser(kGroup, sum.count - i);
    group.weights += i;
    for (int g = 0; g < kGroup; ++g)
      lines.enqueue(group.first_line + kLinesAhead + g, sum.first, sum.width, queue);
    add_line_group<kRegisters / 2 / kBlockVectors>(lines, group, queue.take());
  }
}
