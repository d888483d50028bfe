// A few rows times weights that stream past once, straight from memory into registers.

inline constexpr int kMaxStreamRows = 8;
inline constexpr int kStreamDepth = kPackedRowWords / kMaxStreamRows;
inline constexpr int kRowsTogether = 4;
inline constexpr int kLinesTogether = 2;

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
LANEWISE_INLINE void add_step(const Weights& weights, const int (&lines)[kLinesTogether], int at, int count,
                              const uint32_t* x, F32 (&sums)[kLinesTogether][kRows]) {
  constexpr int kWords = kStepVectors / Dot::kValues;
  LANEWISE_UNROLL
  for (int l = 0; l < kLinesTogether; ++l) {
    const auto step = weights.step(lines[l], at, count);
    F32 products[kRows];
    LANEWISE_UNROLL
    for (int i = 0; i < kWords; ++i) {
      const U32 word = step.template word<Dot>(i);
      LANEWISE_UNROLL
      for (int r = 0; r < kRows; ++r) {
        products[r] = Dot::add(word, load<U32>(x + (r * kWords + i) * kLanes), i == 0 ? F32{} : products[r]);
      }
    }
    LANEWISE_UNROLL
    for (int r = 0; r < kRows; ++r) sums[l][r] = mul_add(products[r], step.scale, sums[l][r]);
  }
}

// Adds the products of kRows rows and two columns of the tile, over the depth from `begin` to `end`.
template <class Dot, int kRows, class Weights>
LANEWISE_INLINE void dot_lines(const Weights weights, const Tile& tile, int column, int begin, int end,
                               const uint32_t* x, float (*out)[kMaxTileColumns], int lines_ahead) {
  // An odd last line is taken twice. Its second sum lands past the tile's columns.
  const int lines[] = {tile.first_column + column, tile.first_column + lesser(column + 1, tile.columns - 1)};
  F32 sums[kLinesTogether][kRows] = {};
  int at = begin;
  for (; at + kStep <= end; at += kStep, x += kRows * kStep / Dot::kValues) {
    LANEWISE_UNROLL
    for (int l = 0; l < kLinesTogether; ++l) weights.prefetch_values(lines[l] + lines_ahead, at, kStep);
    add_step<Dot>(weights, lines, at, kStep, x, sums);
  }
  if (at < end) {
    for (int line : lines) weights.prefetch_values(line + lines_ahead, at, kStep);
    add_step<Dot>(weights, lines, at, end - at, x, sums);
  }
  LANEWISE_UNROLL
  for (int r = 0; r < kRows; ++r) {
    LANEWISE_UNROLL
    for (int l = 0; l < kLinesTogether; ++l) out[r][column + l] += sum_of_lanes(sums[l][r]);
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
  constexpr int kBytesAhead = 4096;
  const int lines_ahead =
      kLinesTogether *
      static_cast<int>(ceil_div(kBytesAhead, kLinesTogether * greater<int64_t>(weights.stride, 16)));
  for (int r = 0; r < x.count; ++r) std::memset(sums[r], 0, sizeof sums[r]);
  for (int begin = 0; begin < x.length; begin += kStreamDepth) {
    const int end = lesser(begin + kStreamDepth, x.length);
    const int row_words = round_up(end - begin, kStep) / Dot::kValues;
    for (int r = 0; r < x.count; r += kRowsTogether) {
      arrange_rows<Dot, Weights>(x, r, lesser(kRowsTogether, x.count - r), begin, end,
                                 buffers.rows + r * row_words);
    }
    for (int column = 0; column < tile.columns; column += kLinesTogether) {
      for (int r = 0; r < x.count; r += kRowsTogether) {
        dot_lines<Dot>(x.count - r, weights, tile, column, begin, end, buffers.rows + r * row_words, sums + r,
                       lines_ahead);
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
    add_weighted_lines(weights, begin, depth, tile.first_column, tile.columns, inputs, pitch, x.count,
                       sums[0], kMaxTileColumns);
  }
}
