// Attention for a few rows. Channels lie across the lanes, so none is idle, and K and V stream past once.

inline constexpr int kMaxDecodeRows = kLanes / 2;

// scores[row * kKeyBlock + i] = queries[row] . keys[i]. It makes one vector of scores at a time, so rows are
// rounded up to kRows, and keys to a whole vector.
template <int kRows, class Source>
void multiply_keys(const Source keys, int count, const float* queries, int rows, float* scores) {
  if constexpr (kRows > 1) {
    if (rows <= kRows / 2) return multiply_keys<kRows / 2>(keys, count, queries, rows, scores);
  }
  constexpr int kKeys = kLanes / kRows, kKeysAhead = 32;
  for (int i = 0; i < round_up(count, kLanes); i += kKeys) {
    F32 products[kRows * kKeys] = {};
    for (int at = 0; at < keys.length; at += kBlockValues) {
      LANEWISE_UNROLL
      for (int k = 0; k < kKeys; ++k) {
        keys.prefetch_block(i + k + kKeysAhead, at);
        const Block block = keys.block(i + k, at);
        LANEWISE_UNROLL
        for (int j = 0; j < kRows * kBlockVectors; ++j) {
          const int row = j / kBlockVectors, v = j % kBlockVectors;
          F32& product = products[row * kKeys + k];
          product =
              mul_add(load(queries + row * kMaxForwardHeadSize + at + v * kLanes), block.vectors[v], product);
        }
      }
    }
    float sums[kRows][kKeys];
    store(sums, sum_each(products));
    LANEWISE_UNROLL
    for (int row = 0; row < kRows; ++row)
      std::memcpy(scores + row * kKeyBlock + i, sums[row], sizeof sums[row]);
  }
}

// The online softmax of one row over a block of keys: turns products into probabilities, and rescales the
// output so far.
inline void softmax_keys(const AttentionParams& params, const KeyWalk& walk, int row, float* scores,
                         PartialRows out) {
  const Scorer scorer{params.scale, params.softcap};
  const int count = walk.count;
  F32 max = splat(out.max(row));
  for (int i = 0; i < count; i += kLanes) {
    const I32 is_seen = (walk.seen[i / kWordBits][row] >> i % kWordBits & splat(1u) << lane_numbers()) != 0;
    F32 bias = walk.has_bias ? walk.biases().load(row, i) : F32{};
    if (params.alibi.slopes) bias += rounded(walk.alibi_of_keys(i, row));
    const F32 score = masked(scorer(load(scores + i)), bias, is_seen);
    store(scores + i, score);
    max = larger(score, max);
  }
  max = splat(largest_lane(max));

  const F32 shift = shift_for(max), decay = exp_of_negative(out.max(row) - shift);
  F32 sum{};
  for (int i = 0; i < count; i += kLanes) {
    const F32 prob = exp_of_negative(load(scores + i) - shift);
    store(scores + i, prob);
    sum += prob;
  }
  for (int i = 0; walk.dropout && i < count; i += kLanes)
    store(scores + i, walk.dropout->keeps_keys(i, row) ? load(scores + i) : F32{});
  out.max(row) = max[0];
  out.sum(row) = out.sum(row) * decay[0] + sum_of_lanes(sum);
  for (int at = 0; at < out.head_size; at += kLanes)
    store(out.values(row) + at, load(out.values(row) + at) * decay);
}

inline void attend_few_rows(const RowTile& tile, KeyRange range, AttentionWorkspace& workspace,
                            PartialRows out) {
  const AttentionParams& params = *tile.params;
  const TileRows queries(tile, params.q);
  std::memset(out.data, 0, tile.rows * out.pitch() * sizeof(float));
  for (int row = 0; row < tile.rows; ++row) out.max(row) = -INFINITY;
  float* widened = workspace.outputs;
  for (int row = 0; row < kMaxDecodeRows; ++row) {
    for (int at = 0; at < round_up(params.head_size, kBlockValues); at += kLanes) {
      store(widened + row * kMaxForwardHeadSize + at, row < tile.rows ? queries.source.load(row, at) : F32{});
    }
  }
  float* scores = workspace.scores;
  for (KeyWalk walk(tile, range, kLanes); walk.advance();) {
    with_rows(params, walk.keys, [&](auto keys) {
      multiply_keys<kMaxDecodeRows>(keys, walk.count, widened, tile.rows, scores);
    });
    for (int row = 0; row < tile.rows; ++row) softmax_keys(params, walk, row, scores + row * kKeyBlock, out);
    with_rows(params, walk.values, [&](auto values) {
      add_weighted_rows(
          values, {0, walk.count, 0, values.length, tile.rows, scores, kKeyBlock, out.data, out.pitch()});
    });
  }
}
