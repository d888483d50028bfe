// Many rows times weights. The weights are decoded a small panel at a time, and each panel serves every row.

// A strip of this many words stays in L1 while the panel's register tiles pass over it.
inline constexpr int kBlockWords = 128;

template <class Dot, class Weights>
void multiply_blocked(const Weights& weights, bool lines_are_columns, GatheredLines x, const Tile& tile,
                      ProductBuffers& buffers, TileSums& sums) {
  constexpr int kBlockDepth = kBlockWords * Dot::kValues;
  // Fewer rows are packed to a greater depth, so that weight lines are read in longer runs.
  const int packed_words = kPackedRowWords / round_up(x.count, kLanes) / kBlockWords * kBlockWords;
  const int panel_columns = lines_are_columns ? kTileRowsMultiple : kColumnGrain;

  for (int begin = 0; begin < x.length; begin += packed_words * Dot::kValues) {
    const int end = lesser(begin + packed_words * Dot::kValues, x.length);
    for (int row = 0; row < x.count; row += kStripWidth) {
      pack_strip<Dot>(x, row, strip_width(row, x.count), begin, words_for<Dot>(end - begin),
                      buffers.rows + row * packed_words);
    }

    for (int column = 0; column < tile.columns; column += panel_columns) {
      const int columns = lesser(panel_columns, tile.columns - column), first = tile.first_column + column;
      for (int at = begin; at < end; at += kBlockDepth) {
        const int depth = lesser(kBlockDepth, end - at), words = words_for<Dot>(depth);
        if (lines_are_columns) {
          pack_lines_as_rows<Dot>(weights, first, columns, at, words, buffers.panel);
          const bool is_last = at + kBlockDepth >= end;
          for (int i = 0; i < columns; ++i) {
            weights.prefetch_values(first + i + (is_last ? columns : 0), is_last ? begin : at + kBlockDepth,
                                    kBlockDepth);
          }
        } else {
          pack_lines_as_depth<Dot>(weights, at, depth, first, columns, buffers.panel, kColumnGrain);
        }

        for (int row = 0; row < x.count; row += kStripWidth) {
          const int width = strip_width(row, x.count);
          const uint32_t* strip = buffers.rows + row * packed_words + (at - begin) / Dot::kValues * width;
          float* strip_sums = buffers.strip_sums + row * kMaxTileColumns + column * width;
          if (lines_are_columns) {
            multiply_panel<Dot, kPanelPitch>(
                {buffers.panel, 1, columns, words, strip, width, strip_sums, at > 0});
          } else {
            multiply_panel<Dot, 1>(
                {buffers.panel, kColumnGrain, columns, words, strip, width, strip_sums, at > 0});
          }
        }
      }
    }
  }

  for (int row = 0; row < x.count; row += kStripWidth) {
    unpack_sums(buffers.strip_sums + row * kMaxTileColumns, strip_width(row, x.count), tile.columns,
                lesser(kStripWidth, x.count - row), sums[row], kMaxTileColumns);
  }
}
