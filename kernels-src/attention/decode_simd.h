// Attention for a few rows. Channels lie across the lanes, so none is idle, and K and V stream past once.

inline constexpr int kMaxDecodeRows = kLanes / 2;

// scores[row][i] = queries[row] . keys[first + i] for i < kLanes, with zeros from `count` on.
template <class Lines>
LANEWISE_INLINE void multiply_keys(const Lines& keys, int first, int count, int rows, float* scores,
                                   AttentionWorkspace& workspace) {
  const int words = round_up(keys.length, kLanes);
  for (int i = 0; i < kLanes; ++i) {
    keys.prefetch_values(first + i + 2 * kMaxLanes, 0, keys.length);
    for (int at = 0; at < words; at += kLanes) {
      store(workspace.keys + i * kPanelPitch + at, i < count ? keys.load(first + i, at) : F32{});
    }
  }
  for (int row = 0; row < rows; ++row) {
    F32 products[kLanes] = {};
    for (int at = 0; at < words; at += kLanes) {
      const F32 query = load(workspace.queries + row * kMaxHeadSize + at);
      LANEWISE_UNROLL
      for (int i = 0; i < kLanes; ++i)
        products[i] = mul_add(query, load(workspace.keys + i * kPanelPitch + at), products[i]);
    }
    store(scores + row * kKeyBlock, sum_each(products));
  }
}

// Turns one row's products with the keys [first, first + count) into weights, and rescales its past.
inline void weigh_keys(const RowTile& tile, int row, int first, int count, float* scores, PartialRows out) {
  const Scorer scorer{tile.params->scale, tile.params->softcap};
  const KeyRange seen = tile.keys_of(row);
  const int end = lesser(seen.end, first + count), begin = lesser(seen.begin, end);
  F32 max = splat(out.max(row));
  for (int i = 0; i < count; i += kLanes) {
    const F32 score =
        masked(scorer(load(scores + i)), I32(lane_numbers()) + (first + i), I32{} + begin, I32{} + end);
    store(scores + i, score);
    max = larger(score, max);
  }
  max = splat(largest_lane(max));

  const F32 shift = shift_for(max), decay = exp_of_negative(out.max(row) - shift);
  F32 sum{};
  for (int i = 0; i < count; i += kLanes) {
    const F32 weight = exp_of_negative(load(scores + i) - shift);
    store(scores + i, weight);
    sum += weight;
  }
  out.max(row) = max[0];
  out.sum(row) = out.sum(row) * decay[0] + sum_of_lanes(sum);
  for (int at = 0; at < out.head_size; at += kLanes)
    store(out.values(row) + at, load(out.values(row) + at) * decay);
}

template <class Lines>
void attend_few_rows(const RowTile& tile, GatheredLines queries, const Lines keys, const Lines values,
                     KeyRange range, AttentionWorkspace& workspace, PartialRows out) {
  std::memset(out.data, 0, tile.rows * out.pitch() * sizeof(float));
  for (int row = 0; row < tile.rows; ++row) {
    out.max(row) = -INFINITY;
    for (int at = 0; at < queries.length; at += kLanes)
      store(workspace.queries + row * kMaxHeadSize + at, queries.load(row, at));
  }
  float* scores = workspace.scores;
  for (int first = range.begin; first < range.end; first += kKeyBlock) {
    const int count = lesser(kKeyBlock, range.end - first);
    for (int i = 0; i < count; i += kLanes)
      multiply_keys(keys, first + i, count - i, tile.rows, scores + i, workspace);
    for (int row = 0; row < tile.rows; ++row)
      weigh_keys(tile, row, first, count, scores + row * kKeyBlock, out);
    add_weighted_lines(values, first, count, 0, values.length, scores, kKeyBlock, tile.rows, out.data,
                       out.pitch());
  }
}
