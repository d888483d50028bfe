// Many rows times weights. The weights are decoded a small panel at a time, and each panel serves every row.

// A strip of this many words stays in L1 while the panel's register tiles pass over it.
inline constexpr int kBlockWords = 128;

struct PanelPlace {
  int column, columns;  // Within the tile.
  int at, depth;
};

template <class Dot, class Weights>
void multiply_blocked(const Weights& weights, bool lines_are_columns, GatheredLines x, const Tile& tile,
                      ProductBuffers& buffers, TileSums& sums) {
  constexpr int kBlockDepth = kBlockWords * Dot::kValues;
  // Fewer rows are packed to a greater depth, so that weight lines are read in longer runs.
  const int packed_words = kPackedRowWords / round_up(x.count, kLanes) / kBlockWords * kBlockWords;
  const int panel_columns = lines_are_columns ? kTileRowsMultiple : kColumnGrain;
  PrefetchQueue queue;

  for (int begin = 0; begin < x.length; begin += packed_words * Dot::kValues) {
    const int end = lesser(begin + packed_words * Dot::kValues, x.length);
    for (int row = 0; row < x.count; row += kStripWidth) {
      pack_strip<Dot>(x, row, strip_width(row, x.count), begin, words_for<Dot>(end - begin),
                      buffers.rows + row * packed_words);
    }

    // Panels go in the order in which the weights are stored.
    const int across = ceil_div(tile.columns, panel_columns), down = ceil_div(end - begin, kBlockDepth);
    const auto panel_at = [&](int i) {
      const int column = (lines_are_columns ? i / down : i % across) * panel_columns;
      const int at = begin + (lines_are_columns ? i % down : i / across) * kBlockDepth;
      return PanelPlace{column, lesser(panel_columns, tile.columns - column), at,
                        lesser(kBlockDepth, end - at)};
    };
    for (int i = 0; i < across * down; ++i) {
      const auto [column, columns, at, depth] = panel_at(i);
      const int first = tile.first_column + column, words = words_for<Dot>(depth);
      const PanelPlace next = panel_at(lesser(i + 1, across * down - 1));
      if (lines_are_columns) {
        pack_lines_as_rows<Dot>(weights, first, columns, at, words, buffers.panel);
        for (int j = 0; j < next.columns; ++j)
          weights.enqueue(tile.first_column + next.column + j, next.at, next.depth, queue);
      } else {
        pack_lines_as_depth<Dot>(weights, at, depth, first, columns, buffers.panel, kColumnGrain);
        for (int j = 0; j < next.depth; ++j)
          weights.enqueue(next.at + j, tile.first_column + next.column, next.columns, queue);
      }

      PrefetchQueue::Pending prefetches = queue.take();
      for (int row = 0; row < x.count; row += kStripWidth) {
        const int width = strip_width(row, x.count);
        const uint32_t* strip = buffers.rows + row * packed_words + (at - begin) / Dot::kValues * width;
        float* strip_sums = buffers.strip_sums + row * kMaxTileColumns + column * width;
        if (lines_are_columns) {
          multiply_panel<Dot, kPanelPitch>(
              {buffers.panel, 1, columns, words, strip, width, strip_sums, at > 0}, prefetches);
        } else {
          multiply_panel<Dot, 1>(
              {buffers.panel, kColumnGrain, columns, words, strip, width, strip_sums, at > 0}, prefetches);
        }
      }
      prefetches.issue_all();
    }
  }

  for (int row = 0; row < x.count; row += kStripWidth) {
    unpack_sums(buffers.strip_sums + row * kMaxTileColumns, strip_width(row, x.count), tile.columns,
                lesser(kStripWidth, x.count - row), sums[row], kMaxTileColumns);
  }
}
