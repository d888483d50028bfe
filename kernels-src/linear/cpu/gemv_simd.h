// The CPU's GEMV: a few rows times weights that are read once, straight from memory into registers.

inline constexpr int kGemvK = kPackedRowWords / kMaxGemvRows;
inline constexpr int kRowsTogether = 4;
inline constexpr int kWeightRowsTogether = 2;
// Independent chains of multiply-adds hide their latency. AVX2 is faster with one for each half of a step.
inline constexpr int kChains = kLanes == 8 ? 2 : 1;

// Two distant rows, one from each half of the tile, make two sequential streams, which memory serves faster
// than two neighbouring rows. With an odd count, the last is read twice, for a sum past the tile's columns.
LANEWISE_INLINE int weight_row(const Tile& tile, int column, int stream) {
  const int half = ceil_div(tile.columns, kWeightRowsTogether);
  return tile.first_column + lesser(column + stream * half, tile.columns - 1);
}

LANEWISE_INLINE int rows_to_prefetch(int64_t stride) {
  constexpr int kBytesAhead = kLanes == 16 ? 4096 : 2048;
  return static_cast<int>(ceil_div(kBytesAhead, greater<int64_t>(stride, 16)));
}

// The sum of each unit of an input row, which is all that the unit's offset multiplies.
struct alignas(kCacheLineBytes) UnitSums {
  static_assert(kGemvK <= RowFactors::kUnits * kUnitWeights);

  float sums[RowFactors::kUnits];

  __attribute__((noinline)) void fill(GatheredRows x, int row, int begin, int end) {
    for (int at = begin; at < end; at += kLanes * kUnitWeights) {
      F32 units[kLanes] = {};
      for (int i = 0; i < lesser(kLanes * kUnitWeights, end - at); i += kLanes)
        units[i / kUnitWeights] += x.load(row, at + i);
      store(sums + (at - begin) / kUnitWeights, sum_each(units));
    }
  }
};

template <class Weights>
inline constexpr bool kIsPlanar = std::is_base_of_v<PlanarWeights, Weights>;

// One copy serves every format.
__attribute__((noinline)) inline void load_step(const GatheredRows& x, int row, int at,
                                                F32 (&values)[kStepVectors]) {
  for (int i = 0; i < kStepVectors; ++i) values[i] = x.load(row, at + i * kLanes);
}

// Packs `rows` input rows as packed[step][row][word], permuted to match the weights' steps.
template <class Dot, class Weights>
void arrange_rows(GatheredRows x, int first_row, int rows, int begin, int end, uint32_t* packed) {
  for (int at = begin; at < end; at += kStep) {
    for (int row = first_row; row < first_row + rows; ++row) {
      F32 values[kStepVectors];
      load_step(x, row, at, values);
      Weights::arrange(values);
      LANEWISE_UNROLL
      for (int i = 0; i < kStepVectors / Dot::kValues; ++i, packed += kLanes) {
        if constexpr (Dot::kValues == 1) {
          store(packed, values[i]);
        } else {
          store(packed, Dot::join(values[i], values[i + 4]));
        }
      }
    }
  }
}

// Scales multiply sums of products, never weights, so no scale is too large or too small.
template <class Dot, int kRows, class Weights>
LANEWISE_INLINE void add_step(const Weights& weights,
                              typename Weights::Cursor (&cursors)[kWeightRowsTogether], int rows_ahead,
                              const uint32_t* x, F32 (&sums)[kWeightRowsTogether][kRows]) {
  constexpr int kWords = kStepVectors / Dot::kValues;
  LANEWISE_UNROLL
  for (int l = 0; l < kWeightRowsTogether; ++l) {
    const auto step = weights.take_step(cursors[l], rows_ahead);
    constexpr int kScales = sizeof step.scales / sizeof(F32), kSums = greater(kChains, kScales);
    F32 products[kSums][kRows] = {};
    LANEWISE_UNROLL
    for (int turn = 0; turn < kWords; ++turn) {
      const int i = turn / kChains + turn % kChains * kWords / kChains;
      const int chain = kScales == 2 ? i % 2 : turn % kChains;
      const U32 word = step.template word<Dot>(i);
      LANEWISE_UNROLL
      for (int r = 0; r < kRows; ++r)
        products[chain][r] = Dot::add(word, load<U32>(x + (r * kWords + i) * kLanes), products[chain][r]);
    }
    LANEWISE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      if constexpr (kSums > kScales) products[0][r] += products[1][r];
      LANEWISE_UNROLL
      for (int half = 0; half < kScales; ++half)
        sums[l][r] = mul_add(products[half][r], step.scales[half], sums[l][r]);
    }
  }
}

// Some input rows, for k in [begin, end).
struct ArrangedRows {
  int begin, end;
  const uint32_t* words;
  const UnitSums* unit_sums;
};

// Adds the products of kRows inputs and two rows of weights.
template <class Dot, int kRows, class Weights>
__attribute__((noinline)) void dot_weight_rows(const Weights& weights, const Tile& tile, int column,
                                               const ArrangedRows& inputs, float (*out)[kMaxTileColumns],
                                               int rows_ahead) {
  const int half = ceil_div(tile.columns, kWeightRowsTogether), begin = inputs.begin, end = inputs.end;
  const uint32_t* x = inputs.words;
  typename Weights::Cursor cursors[] = {weights.cursor(weight_row(tile, column, 0), begin),
                                        weights.cursor(weight_row(tile, column, 1), begin)};
  F32 sums[kWeightRowsTogether][kRows] = {};
  [[maybe_unused]] RowFactors factors[kWeightRowsTogether];
  if constexpr (kIsPlanar<Weights>) {
    LANEWISE_UNROLL
    for (int l = 0; l < kWeightRowsTogether; ++l) {
      weights.read_factors(weight_row(tile, column, l), begin, end, rows_ahead, factors[l]);
      cursors[l].scales = factors[l].scales[0];
    }
    for (int i = 0; weights.has_offsets() && i < (end - begin) / kUnitWeights; i += kLanes) {
      LANEWISE_UNROLL
      for (int j = 0; j < kWeightRowsTogether * kRows; ++j) {
        F32& sum = sums[j / kRows][j % kRows];
        sum = mul_add(load(factors[j / kRows].offsets + i), load(inputs.unit_sums[j % kRows].sums + i), sum);
      }
    }
  }
  // A short last step goes round again, from padded copies, so that the step is compiled only once.
  U32 room[kWeightRowsTogether][kStepVectors];
  for (int steps = (end - begin) / kStep, left = (end - begin) % kStep;;) {
    for (int step = 0; step < steps; ++step, x += kRows * kStep / Dot::kValues)
      add_step<Dot>(weights, cursors, rows_ahead, x, sums);
    if (__builtin_expect(left == 0, 1)) break;
    LANEWISE_UNROLL
    for (int l = 0; l < kWeightRowsTogether; ++l) cursors[l].pad(left, room[l]);
    steps = 1, left = 0;
    asm("" : "+r"(steps), "+r"(left));  // Or GCC would peel that round off after all.
  }
  LANEWISE_UNROLL
  for (int r = 0; r < kRows; ++r) {
    LANEWISE_UNROLL
    for (int l = 0; l < kWeightRowsTogether; ++l) out[r][column + l * half] += sum_of_lanes(sums[l][r]);
  }
}

template <class Dot, int kRows = kRowsTogether, class Weights>
LANEWISE_INLINE void dot_weight_rows(int rows, const Weights& weights, const Tile& tile, int column,
                                     const ArrangedRows& inputs, float (*out)[kMaxTileColumns],
                                     int rows_ahead) {
  if constexpr (kRows > 1) {
    if (rows < kRows)
      return dot_weight_rows<Dot, kRows - 1>(rows, weights, tile, column, inputs, out, rows_ahead);
  }
  dot_weight_rows<Dot, kRows>(weights, tile, column, inputs, out, rows_ahead);
}

// For K-major weights: a dot product for each output.
template <class Dot, class Weights>
void gemv_k_major(const Weights weights, GatheredRows x, const Tile tile, ProductBuffers& buffers,
                  TileSums& sums) {
  const int half = ceil_div(tile.columns, kWeightRowsTogether), rows_ahead = rows_to_prefetch(weights.stride);
  UnitSums unit_sums[kMaxGemvRows];
  for (int r = 0; r < x.count; ++r) std::memset(sums[r], 0, sizeof sums[r]);
  for (int begin = 0; begin < x.length; begin += kGemvK) {
    const int end = lesser(begin + kGemvK, x.length);
    const int row_words = round_up(end - begin, kStep) / Dot::kValues;
    for (int r = 0; r < x.count; r += kRowsTogether) {
      arrange_rows<Dot, Weights>(x, r, lesser(kRowsTogether, x.count - r), begin, end,
                                 buffers.rows + r * row_words);
    }
    if constexpr (kIsPlanar<Weights>) {
      for (int r = 0; weights.has_offsets() && r < x.count; ++r) unit_sums[r].fill(x, r, begin, end);
    }
    // All the inputs together would not fit in L1. So each few of them pass over a batch of weights, which
    // stays in L2.
    constexpr int kBatch = 16;
    for (int first = 0; first < half; first += kBatch) {
      for (int r = 0; r < x.count; r += kRowsTogether) {
        const ArrangedRows inputs{begin, end, buffers.rows + r * row_words, unit_sums + r};
        for (int column = first; column < lesser(first + kBatch, half); ++column)
          dot_weight_rows<Dot>(x.count - r, weights, tile, column, inputs, sums + r, rows_ahead);
      }
    }
  }
}

// For N-major weights: a weighted sum of their stored rows.
template <class Weights>
void gemv_n_major(const Weights& weights, GatheredRows x, const Tile& tile, ProductBuffers& buffers,
                  TileSums& sums) {
  float* inputs = buffers.packed_sums;
  for (int r = 0; r < x.count; ++r) std::memset(sums[r], 0, sizeof sums[r]);
  for (int begin = 0; begin < x.length; begin += kGemvK) {
    const int size_k = lesser(kGemvK, x.length - begin), pitch = round_up(size_k, kLanes);
    for (int r = 0; r < x.count; ++r) {
      for (int i = 0; i < size_k; i += kLanes) store(inputs + r * pitch + i, x.load(r, begin + i));
    }
    add_weighted_rows(weights, {begin, size_k, tile.first_column, tile.columns, x.count, inputs, pitch,
                                sums[0], kMaxTileColumns});
  }
}
