// Chooses the kernel for one task, and merges the parts of a tile.

inline bool prefers_pairs(const AttentionParams& params) {
  return kHasPairDot && params.dtype == DType::kBF16 && has_fast_pair_dot();
}

// Reads no key outside `range`.
inline void attend(const RowTile& tile, KeyRange range, AttentionWorkspace& workspace, PartialRows out) {
  if (tile.rows <= kMaxDecodeRows) return attend_few_rows(tile, range, workspace, out);
  (prefers_pairs(*tile.params) ? attend_many_rows<Bf16Dot> : attend_many_rows<FloatDot>)(tile, range,
                                                                                         workspace, out);
}

// Merges `parts` consecutive results for the tile, in order, adds the sinks, and writes out and lse.
inline void finish_rows(const RowTile& tile, PartialRows partial, int parts) {
  const AttentionParams& params = *tile.params;
  for (int row = 0; row < tile.rows; ++row) {
    const float sink = tile.sink_of(row);
    float max = sink;
    for (int part = 0; part < parts; ++part) max = greater(max, partial.max(part * tile.rows + row));
    // Testing for equality first avoids inf - inf, for an infinite sink or a row with no key.
    const auto weight_of = [max](float part_max) {
      return part_max == max ? 1.0f : std::exp(part_max - max);
    };

    float sum = 0;
    float* values = partial.values(row);
    for (int part = 0; part < parts; ++part) {
      const int from = part * tile.rows + row;
      const float weight = weight_of(partial.max(from));
      sum += weight * partial.sum(from);
      for (int at = 0; at < params.head_size; at += kLanes) {
        store(values + at,
              mul_add(splat(weight), load(partial.values(from) + at), part == 0 ? F32{} : load(values + at)));
      }
    }

    // A row with no key may hold 0 * NaN from a key that its neighbours see.
    const bool is_empty = sum == 0;
    if (sink != -INFINITY) sum += weight_of(sink);
    void* out = tile.row_in(params.out, row);
    for (int at = 0; at < params.head_size; at += kLanes) {
      store_floats(params.dtype, out, at, params.head_size,
                   is_empty ? F32{} : load(values + at) / sum * params.value_scale);
    }
    if (params.lse) params.lse[tile.index_of(row)] = max + std::log(sum);
  }
}
