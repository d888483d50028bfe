// The CPU's GEMV: a few rows times weights that are read once, straight from memory into registers.

inline constexpr int kGemvK = kPackedRowWords / kMaxGemvRows;
inline constexpr int kRowsTogether = 4;
inline constexpr int kWeightRowsTogether = 2;
// Independent chains of multiply-adds hide their latency. AVX2 is faster with one for each half of a step.
inline constexpr int kChains = kLanes == 8 ? 2 : 1;

// Packs `rows` input rows as packed[step][row][word], permuted to match the weights' steps.
template <class Dot, class Weights>
void arrange_rows(GatheredRows x, int first_row, int rows, int begin, int end, uint32_t* packed) {
  for (int at = begin; at < end; at += kStep) {
    for (int row = first_row; row < first_row + rows; ++row) {
      F32 values[kStepVectors];
      for (int i = 0; i < kStepVectors; ++i) values[i] = x.load(row, at + i * kLanes);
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
                              typename Weights::Cursor (&cursors)[kWeightRowsTogether], int count,
                              int rows_ahead, const uint32_t* x, F32 (&sums)[kWeightRowsTogether][kRows]) {
  constexpr int kWords = kStepVectors / Dot::kValues;
  LANEWISE_UNROLL
  for (int l = 0; l < kWeightRowsTogether; ++l) {
    const auto step = weights.take_step(cursors[l], count, rows_ahead);
    F32 products[kChains][kRows];
    LANEWISE_UNROLL
    for (int turn = 0; turn < kWords; ++turn) {
      const int chain = turn % kChains, i = turn / kChains + chain * kWords / kChains;
      const U32 word = step.template word<Dot>(i);
      LANEWISE_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const U32 inputs = load<U32>(x + (r * kWords + i) * kLanes);
        products[chain][r] = Dot::add(word, inputs, turn < kChains ? F32{} : products[chain][r]);
      }
    }
    LANEWISE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      if constexpr (kChains == 2) products[0][r] += products[1][r];
      sums[l][r] = mul_add(products[0][r], step.scale, sums[l][r]);
    }
  }
}

// Adds the products of kRows inputs and two rows of weights, one from each half of the tile, for k in [begin,
// end).
template <class Dot, int kRows, class Weights>
__attribute__((noinline)) void dot_weight_rows(const Weights& weights, const Tile& tile, int column,
                                               int begin, int end, const uint32_t* x,
                                               float (*out)[kMaxTileColumns], int rows_ahead) {
  const int half = ceil_div(tile.columns, kWeightRowsTogether);
  // With an odd count, the last row is read twice. Its second sum lands past the tile's columns.
  typename Weights::Cursor cursors[] = {
      weights.cursor(tile.first_column + column, begin),
      weights.cursor(tile.first_column + lesser(column + half, tile.columns - 1), begin)};
  F32 sums[kWeightRowsTogether][kRows] = {};
  int left = end - begin;
  for (; left >= kStep; left -= kStep, x += kRows * kStep / Dot::kValues)
    add_step<Dot>(weights, cursors, kStep, rows_ahead, x, sums);
  if (left > 0) add_step<Dot>(weights, cursors, left, rows_ahead, x, sums);
  LANEWISE_UNROLL
  for (int r = 0; r < kRows; ++r) {
    LANEWISE_UNROLL
    for (int l = 0; l < kWeightRowsTogether; ++l) out[r][column + l * half] += sum_of_lanes(sums[l][r]);
  }
}

template <class Dot, int kRows = kRowsTogether, class Weights>
LANEWISE_INLINE void dot_weight_rows(int rows, const Weights& weights, const Tile& tile, int column,
                                     int begin, int end, const uint32_t* x, float (*out)[kMaxTileColumns],
                                     int rows_ahead) {
  if constexpr (kRows > 1) {
    if (rows < kRows)
      return dot_weight_rows<Dot, kRows - 1>(rows, weights, tile, column, begin, end, x, out, rows_ahead);
  }
  dot_weight_rows<Dot, kRows>(weights, tile, column, begin, end, x, out, rows_ahead);
}

// For K-major weights: a dot product for each output.
template <class Dot, class Weights>
void gemv_k_major(const Weights weights, GatheredRows x, const Tile tile, ProductBuffers& buffers,
                  TileSums& sums) {
  // Two distant rows make two sequential streams, which memory serves faster than two neighbouring rows.
  constexpr int kBytesAhead = 8192;
  const int half = ceil_div(tile.columns, kWeightRowsTogether);
  const int rows_ahead = static_cast<int>(ceil_div(kBytesAhead, greater<int64_t>(weights.stride, 16)));
  for (int r = 0; r < x.count; ++r) std::memset(sums[r], 0, sizeof sums[r]);
  for (int begin = 0; begin < x.length; begin += kGemvK) {
    const int end = lesser(begin + kGemvK, x.length);
    const int row_words = round_up(end - begin, kStep) / Dot::kValues;
    for (int r = 0; r < x.count; r += kRowsTogether) {
      arrange_rows<Dot, Weights>(x, r, lesser(kRowsTogether, x.count - r), begin, end,
                                 buffers.rows + r * row_words);
    }
    // All the inputs together would not fit in L1. So each few of them pass over a batch of weights, which
    // stays in L2.
    constexpr int kBatch = 16;
    for (int first = 0; first < half; first += kBatch) {
      for (int r = 0; r < x.count; r += kRowsTogether) {
        for (int column = first; column < lesser(first + kBatch, half); ++column) {
          dot_weight_rows<Dot>(x.count - r, weights, tile, column, begin, end, buffers.rows + r * row_words,
                               sums + r, rows_ahead);
        }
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
