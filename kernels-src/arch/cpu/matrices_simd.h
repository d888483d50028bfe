// Sources: matrices that are read as rows of floats, however they are stored. A Source has block(row, at),
// which gives 32 values from `at`, with zeros past the row's end, and enqueue(row, at, count, queue), which
// queues a prefetch of those values.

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
struct DenseRows {
  const uint8_t* data;
  int64_t stride;  // In bytes.
  int length;

  LANEWISE_INLINE Block block(int row, int at) const {
    return load_block(kDType, data + row * stride, at, length);
  }

  LANEWISE_INLINE void enqueue(int row, int at, int count, PrefetchQueue& queue) const {
    queue.add(address_of(data, row * stride + at * size_of(kDType)), count * size_of(kDType));
  }
};

// Rows given by pointers, such as keys in a paged cache. The list must extend as far as is prefetched.
template <DType kDType>
struct ListedRows {
  const void* const* pointers;
  int length;

  LANEWISE_INLINE Block block(int row, int at) const { return load_block(kDType, pointers[row], at, length); }

  LANEWISE_INLINE void prefetch_block(int row, int at) const {
    prefetch(address_of(pointers[row], at * size_of(kDType)), kBlockValues * size_of(kDType));
  }

  LANEWISE_INLINE void enqueue(int row, int at, int count, PrefetchQueue& queue) const {
    queue.add(address_of(pointers[row], at * size_of(kDType)), count * size_of(kDType));
  }
};

// The small operand: an expert's tokens, or a tile's queries. Its dtype is chosen at run time, since it is
// read too seldom to earn a kernel for each.
struct GatheredRows {
  const void* const* pointers;
  int count;
  DType dtype;
  int length;

  LANEWISE_INLINE F32 load(int row, int at) const { return load_floats(dtype, pointers[row], at, length); }
};

// sums[r][j] += weights[r][i] * source[first_source_row + i][first + j], summed over i < count, for r < rows
// and j < width rounded up to whole blocks.
struct WeightedSum {
  int first_source_row, count, first, width, rows;
  const float* weights;
  int weight_pitch;
  float* sums;
  int sum_pitch;
};

// Takes kRows rows of the sums at a time, and recurses with half as many for the rest.
template <int kRows, class Source>
void add_row_group(const Source source, WeightedSum sum, PrefetchQueue::Pending pending) {
  for (; sum.rows >= kRows; sum.rows -= kRows) {
    for (int j = 0; j < sum.width; j += kBlockValues) {
      F32 totals[kRows][kBlockVectors] = {};
      for (int i = 0; i < sum.count; ++i) {
        pending.issue();
        const Block block = source.block(sum.first_source_row + i, sum.first + j);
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
    if (sum.rows > 0) return add_row_group<kRows / 2>(source, sum, pending);
  }
  pending.issue_all();
}

// For a few rows of sums. The source is read in groups of rows that stay in L1, so each leaves memory once.
template <class Source>
void add_weighted_rows(const Source& source, const WeightedSum& sum) {
  constexpr int kGroup = 16, kRowsAhead = 2 * kGroup;
  PrefetchQueue queue;
  for (int i = 0; i < sum.count; i += kGroup) {
    WeightedSum group = sum;
    group.first_source_row += i;
    group.count = lesser(kGroup, sum.count - i);
    group.weights += i;
    for (int g = 0; g < kGroup; ++g)
      source.enqueue(group.first_source_row + kRowsAhead + g, sum.first, sum.width, queue);
    add_row_group<kRegisters / 2 / kBlockVectors>(source, group, queue.take());
  }
}
