// A few rows times weights that stream past once, straight from memory into registers.

inline constexpr int kMaxStreamRows = 8;
inline constexpr int kStreamDepth = kPackedRowWords / kMaxStreamRows;
inline constexpr int kRowsTogether = 4;
inline constexpr int kLinesTogether = 2;
// Each multiply of a chain waits for the last. AVX2 is faster with a chain for each half of a step.
inline constexpr int kChains = kLanes == 8 ? 2 : 1;

// Makes packed[step][row][word] for the rows from `first_row`, in the order of the weights' steps.
template <class Dot, class Weights>
void arrange_rows(GatheredLines x, int first_row, int rows, int begin, int end, uint32_t* packed) {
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
LANEWISE_INLINE void add_step(const Weights& weights, typename Weights::Cursor (&cursors)[kLinesTogether],
                              int count, int lines_ahead, const uint32_t* x,
                              F32 (&sums)[kLinesTogether][kRows]) {
  constexpr int kWords = kStepVectors / Dot::kValues;
  LANEWISE_UNROLL
  for (int l = 0; l < kLinesTogether; ++l) {
    const auto step = weights.take_step(cursors[l], count, lines_ahead);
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

// Adds the products of kRows rows and a column from each half of the tile, over the depths [begin, end).
template <class Dot, int kRows, class Weights>
__attribute__((noinline)) void dot_lines(const Weights& weights, const Tile& tile, int column, int begin,
                                         int end, const uint32_t* x, float (*out)[kMaxTileColumns],
                                         int lines_ahead) {
  const int half = ceil_div(tile.columns, kLinesTogether);
  // An odd last line is taken twice. Its second sum lands past the tile's columns.
  typename Weights::Cursor cursors[] = {
      weights.cursor(tile.first_column + column, begin),
      weights.cursor(tile.first_column + lesser(column + half, tile.columns - 1), begin)};
  F32 sums[kLinesTogether][kRows] = {};
  int left = end - begin;
  for (; left >= kStep; left -= kStep, x += kRows * kStep / Dot::kValues)
    add_step<Dot>(weights, cursors, kStep, lines_ahead, x, sums);
  if (left > 0) add_step<Dot>(weights, cursors, left, lines_ahead, x, sums);
  LANEWISE_UNROLL
  for (int r = 0; r < kRows; ++r) {
    LANEWISE_UNROLL
    for (int l = 0; l < kLinesTogether; ++l) out[r][column + l * half] += sum_of_lanes(sums[l][r]);
  }
}

template <class Dot, int kRows = kRowsTogether, class Weights>
LANEWISE_INLINE void dot_lines(int rows, const Weights& weights, const Tile& tile, int column, int begin,
                               int end, const uint32_t* x, float (*out)[kMaxTileColumns], int lines_ahead) {
  if constexpr (kRows > 1) {
    if (rows < kRows)
      return dot_lines<Dot, kRows - 1>(rows, weights, tile, column, begin, end, x, out, lines_ahead);
  }
  dot_lines<Dot, kRows>(weights, tile, column, begin, end, x, out, lines_ahead);
}

// For weights whose lines are columns: a dot product for each output.
template <class Dot, class Weights>
void stream_columns(const Weights weights, GatheredLines x, const Tile tile, ProductBuffers& buffers,
                    TileSums& sums) {
  // Two distant lines at a time make two sequential streams, which memory serves faster than one that hops.
  constexpr int kBytesAhead = 8192;
  const int half = ceil_div(tile.columns, kLinesTogether);
  const int lines_ahead = static_cast<int>(ceil_div(kBytesAhead, greater<int64_t>(weights.stride, 16)));
  for (int r = 0; r < x.count; ++r) std::memset(sums[r], 0, sizeof sums[r]);
  for (int begin = 0; begin < x.length; begin += kStreamDepth) {
    const int end = lesser(begin + kStreamDepth, x.length);
    const int row_words = round_up(end - begin, kStep) / Dot::kValues;
    for (int r = 0; r < x.count; r += kRowsTogether) {
      arrange_rows<Dot, Weights>(x, r, lesser(kRowsTogether, x.count - r), begin, end,
                                 buffers.rows + r * row_words);
    }
    // Rows take turns over a batch of lines: together they would not stay in L1, and the batch stays in L2.
    constexpr int kBatch = 16;
    for (int first = 0; first < half; first += kBatch) {
      for (int r = 0; r < x.count; r += kRowsTogether) {
        for (int column = first; column < lesser(first + kBatch, half); ++column) {
          dot_lines<Dot>(x.count - r, weights, tile, column, begin, end, buffers.rows + r * row_words,
                         sums + r, lines_ahead);
        }
      }
    }
  }
}

// For weights whose lines run across the columns: a weighted sum of lines.
template <class Weights>
void stream_depth(const Weights& weights, GatheredLines x, const Tile& tile, ProductBuffers& buffers,
                  TileSums& sums) {
  float* inputs = buffers.strip_sums;
  for (int r = 0; r < x.count; ++r) std::memset(sums[r], 0, sizeof sums[r]);
  for (int begin = 0; begin < x.length; begin += kStreamDepth) {
    const int depth = lesser(kStreamDepth, x.length - begin), pitch = round_up(depth, kLanes);
    for (int r = 0; r < x.count; ++r) {
      for (int i = 0; i < depth; i += kLanes) store(inputs + r * pitch + i, x.load(r, begin + i));
    }
    add_weighted_lines(weights, {begin, depth, tile.first_column, tile.columns, x.count, inputs, pitch,
                                 sums[0], kMaxTileColumns});
  }
}
