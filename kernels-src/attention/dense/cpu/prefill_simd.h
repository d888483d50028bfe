// Attention for many rows, as two panel products for each block of keys. Rows lie across the lanes, so the
// softmax never has to reduce within a vector.

// The online softmax of every row of a tile.
struct RowStates {
  alignas(F32) float max[kMaxAttentionRows], sum[kMaxAttentionRows];
};

// Turns a vector of rows' products into scores, in place, and gives the largest of them and `past`.
template <bool kPlain, class Dot>
LANEWISE_INLINE F32 score_keys(const ScoreTile<Dot> block, int lane, const float* biases, F32 past,
                               float* scores) {
  const Scorer scorer{block.params.scale, block.params.softcap};
  F32 max[2] = {past, past};
  for (int key = 0; key < block.keys; key += 2) {
    LANEWISE_UNROLL
    for (int i = 0; i < 2; ++i) {
      const int at = (key + i) * block.width + lane;
      const F32 score = kPlain ? load(scores + at) * scorer.scale
                               : masked(scorer(load(scores + at)), biases ? load(biases + at) : F32{},
                                        block.sees(key + i, lane));
      store(scores + at, score);
      max[i] = larger(score, max[i]);
    }
  }
  return larger(max[0], max[1]);
}

// The online softmax of a score tile: turns its products into probabilities, packed as a micropanel, and
// rescales its outputs so far.
template <class Dot>
void softmax_tile(const ScoreTile<Dot> block, RowStates& states, float* outputs,
                  AttentionWorkspace& workspace) {
  const int width = block.width, head_size = block.params.head_size;
  const float* biases = block.pack_biases(workspace.biases);
  for (int lane = 0; lane < width; lane += kLanes) {
    const int row = block.row + lane;
    const F32 past = load(states.max + row);
    const F32 max = block.is_plain() ? score_keys<true>(block, lane, biases, past, workspace.scores)
                                     : score_keys<false>(block, lane, biases, past, workspace.scores);
    const F32 shift = shift_for(max), decay = exp_of_negative(past - shift);
    F32 sum{};
    for (int word = 0; word < block.keys / Dot::kValues; ++word) {
      const float* score = workspace.scores + k_of<Dot>(word) * width + lane;
      const F32 prob = exp_of_negative(load(score) - shift);
      if constexpr (Dot::kValues == 1) {
        store(workspace.probs + word * width + lane, prob);
        sum += prob;
      } else {
        const F32 partner = exp_of_negative(load(score + kLanes * width) - shift);
        store(workspace.probs + word * width + lane, Dot::round_and_join(prob, partner));
        sum += prob + partner;
      }
    }
    store(states.max + row, max);
    store(states.sum + row, mul_add(load(states.sum + row), decay, sum));
    if (lane_bits(decay != 1.0f) == 0) continue;
    for (int channel = 0; channel < head_size; ++channel) {
      store(outputs + channel * width + lane, load(outputs + channel * width + lane) * decay);
    }
  }
}

template <class Dot>
void attend_many_rows(const RowTile& tile, KeyRange range, AttentionWorkspace& workspace, PartialRows out) {
  const AttentionParams& params = *tile.params;
  const int lanes = round_up(tile.rows, kLanes);
  RowStates states;
  std::fill_n(states.max, lanes, -INFINITY);
  std::fill_n(states.sum, lanes, 0.0f);
  const ChannelSums outputs{workspace.outputs, params.head_size, lanes};
  outputs.clear();
  pack_rows<Dot>(TileRows(tile, params.q).source, lanes, workspace.queries);

  PrefetchQueue queue;
  for (KeyWalk walk(tile, range, lanes); walk.advance();) {
    pack_block_k_major<Dot>(params, walk.keys, walk.count, workspace.keys);
    pack_block_mn_major<Dot>(params, walk.values, walk.count, workspace.values);
    PrefetchQueue::Pending prefetches = enqueue_next_block(params, walk, queue);
    for (int row = 0; row < lanes; row += kRegisterTileWidth) {
      const ScoreTile<Dot> block(params, walk, row, lanes);
      if (block.keys == 0) continue;
      block.multiply_over_channels(workspace.keys, workspace.queries, workspace.scores, prefetches);
      softmax_tile(block, states, outputs.micropanel(row), workspace);
      if (walk.dropout) block.drop_packed(workspace.probs);
      block.multiply_over_keys(workspace.values, workspace.probs, outputs.micropanel(row), prefetches);
    }
  }

  outputs.unpack(tile.rows, out);
  for (int row = 0; row < tile.rows; ++row) {
    out.max(row) = states.max[row];
    out.sum(row) = states.sum[row];
  }
}
