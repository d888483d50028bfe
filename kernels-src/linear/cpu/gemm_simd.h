// The CPU's GEMM: many rows times weights. Weights are decoded one small panel at a time, for all rows.

// A micropanel of this many words stays in L1 while it is multiplied by the whole panel.
inline constexpr int kBlockWords = 128;

struct PanelPlace {
  int column, columns;  // Within the tile.
  int at, size_k;
};

template <class Dot, class Weights>
void gemm(const Weights& weights, bool is_k_major, GatheredRows x, const Tile& tile, ProductBuffers& buffers,
          TileSums& sums) {
  constexpr int kPanelK = kBlockWords * Dot::kValues;
  // With fewer rows, more of K fits in the buffer, so each row of weights is read in longer runs.
  const int packed_words = kPackedRowWords / round_up(x.count, kLanes) / kBlockWords * kBlockWords;
  const int panel_columns = is_k_major ? kTileRowsMultiple : kColumnGrain;
  PrefetchQueue queue;

  for (int begin = 0; begin < x.length; begin += packed_words * Dot::kValues) {
    const int end = lesser(begin + packed_words * Dot::kValues, x.length);
    for (int row = 0; row < x.count; row += kRegisterTileWidth) {
      pack_micropanel<Dot>(x, row, register_tile_width(row, x.count), begin, words_for<Dot>(end - begin),
                           buffers.rows + row * packed_words);
    }

    // Panels go in the order in which the weights are stored.
    const int across = ceil_div(tile.columns, panel_columns), down = ceil_div(end - begin, kPanelK);
    const auto panel_at = [&](int i) {
      const int column = (is_k_major ? i / down : i % across) * panel_columns;
      const int at = begin + (is_k_major ? i % down : i / across) * kPanelK;
      return PanelPlace{column, lesser(panel_columns, tile.columns - column), at, lesser(kPanelK, end - at)};
    };
    for (int i = 0; i < across * down; ++i) {
      const auto [column, columns, at, size_k] = panel_at(i);
      const int first = tile.first_column + column, words = words_for<Dot>(size_k);
      const PanelPlace next = panel_at(lesser(i + 1, across * down - 1));
      if (is_k_major) {
        pack_k_major<Dot>(weights, first, columns, at, words, buffers.panel);
        for (int j = 0; j < next.columns; ++j)
          weights.enqueue(tile.first_column + next.column + j, next.at, next.size_k, queue);
      } else {
        pack_mn_major<Dot>(weights, at, size_k, first, columns, buffers.panel, kColumnGrain);
        for (int j = 0; j < next.size_k; ++j)
          weights.enqueue(next.at + j, tile.first_column + next.column, next.columns, queue);
      }

      PrefetchQueue::Pending prefetches = queue.take();
      for (int row = 0; row < x.count; row += kRegisterTileWidth) {
        const int width = register_tile_width(row, x.count);
        const uint32_t* micropanel = buffers.rows + row * packed_words + (at - begin) / Dot::kValues * width;
        float* packed_sums = buffers.packed_sums + row * kMaxTileColumns + column * width;
        if (is_k_major) {
          multiply_panel<Dot, kPanelPitch>(
              {buffers.panel, 1, columns, words, micropanel, width, packed_sums, at > 0}, prefetches);
        } else {
          multiply_panel<Dot, 1>(
              {buffers.panel, kColumnGrain, columns, words, micropanel, width, packed_sums, at > 0},
              prefetches);
        }
      }
      prefetches.issue_all();
    }
  }

  for (int row = 0; row < x.count; row += kRegisterTileWidth) {
    unpack_sums(buffers.packed_sums + row * kMaxTileColumns, register_tile_width(row, x.count), tile.columns,
                lesser(kRegisterTileWidth, x.count - row), sums[row], kMaxTileColumns);
  }
}
