// Attention for many rows, as two panel products for each block of keys. Rows lie across the lanes, so the
// softmax never has to reduce within a vector.

// The running softmax of every row of a tile. Lanes past the last row repeat its keys.
struct RowStates {
  alignas(kCacheLineBytes) float max[kMaxAttentionRows], sum[kMaxAttentionRows];
  alignas(kCacheLineBytes) int32_t begin[kMaxAttentionRows], end[kMaxAttentionRows];
};

// A strip of rows, and the part of a block of keys that it has to look at.
struct StripBlock {
  int row, width;
  int first_key, keys;
  int block_end;
  bool is_masked;
};

// Turns a vector of rows' products into scores, in place, and gives their maximum.
template <bool kPlain>
LANEWISE_INLINE F32 score_keys(const Scorer scorer, const StripBlock block, const RowStates& states, int row,
                               float* scores) {
  const I32 last = load<I32>(states.end + row), end = last < block.block_end ? last : I32{} + block.block_end;
  const I32 first = load<I32>(states.begin + row), begin = first < end ? first : end;
  F32 max[2] = {load(states.max + row), splat(-INFINITY)};
  for (int key = 0; key < block.keys; key += 2) {
    LANEWISE_UNROLL
    for (int i = 0; i < 2; ++i) {
      float* at = scores + (key + i) * block.width;
      const F32 score = kPlain ? load(at) * scorer.scale
                               : masked(scorer(load(at)), I32{} + (block.first_key + key + i), begin, end);
      store(at, score);
      max[i] = larger(score, max[i]);
    }
  }
  return larger(max[0], max[1]);
}

// Turns a strip's products into weights, laid out as a strip of words, and rescales its past outputs.
template <class Dot>
void weigh_strip(const Scorer scorer, const StripBlock block, int head_size, RowStates& states,
                 float* outputs, AttentionWorkspace& workspace) {
  const int width = block.width;
  for (int lane = 0; lane < width; lane += kLanes) {
    const int row = block.row + lane;
    float* scores = workspace.scores + lane;
    const F32 max = block.is_masked || scorer.softcap != 0
                        ? score_keys<false>(scorer, block, states, row, scores)
                        : score_keys<true>(scorer, block, states, row, scores);
    const F32 shift = shift_for(max), decay = exp_of_negative(load(states.max + row) - shift);
    F32 sum{};
    for (int word = 0; word < block.keys / Dot::kValues; ++word) {
      const float* score = scores + depth_of<Dot>(word) * width;
      const F32 weight = exp_of_negative(load(score) - shift);
      if constexpr (Dot::kValues == 1) {
        store(workspace.weights + word * width + lane, weight);
        sum += weight;
      } else {
        const F32 partner = exp_of_negative(load(score + kLanes * width) - shift);
        store(workspace.weights + word * width + lane, Dot::round_and_join(weight, partner));
        sum += weight + partner;
      }
    }
    store(states.max + row, max);
    store(states.sum + row, mul_add(load(states.sum + row), decay, sum));
    if (largest_lane(U32(decay != 1.0f)) == 0) continue;
    for (int channel = 0; channel < head_size; ++channel) {
      store(outputs + channel * width + lane, load(outputs + channel * width + lane) * decay);
    }
  }
}

template <class Dot, class Lines>
void attend_many_rows(const RowTile& tile, GatheredLines queries, const Lines keys, const Lines values,
                      KeyRange range, AttentionWorkspace& workspace, PartialRows out) {
  constexpr int kKeyGrain = Dot::kValues * kLanes;
  const int head_size = queries.length, words = words_for<Dot>(head_size);
  const int channels = round_up(head_size, kTileSums), value_pitch = word_pitch_for(head_size);
  const int lanes = round_up(tile.rows, kLanes);
  const Scorer scorer{tile.params->scale, tile.params->softcap};

  PrefetchQueue queue;
  RowStates states;
  for (int row = 0; row < lanes; ++row) {
    const KeyRange seen = tile.keys_of(lesser(row, tile.rows - 1));
    states.begin[row] = seen.begin;
    states.end[row] = seen.end;
    states.max[row] = -INFINITY;
    states.sum[row] = 0;
  }
  std::memset(workspace.outputs, 0, lanes * channels * sizeof(float));
  for (int row = 0; row < tile.rows; row += kStripWidth) {
    pack_strip<Dot>(queries, row, strip_width(row, tile.rows), 0, words, workspace.queries + row * words);
  }

  for (int first = range.begin; first < range.end; first += kKeyBlock) {
    const int count = lesser(kKeyBlock, range.end - first);
    pack_lines_as_rows<Dot>(keys, first, count, 0, words, workspace.keys);
    pack_lines_as_depth<Dot>(values, first, count, 0, head_size, workspace.values, value_pitch);
    for (int key = first + count; key < lesser(first + 2 * kKeyBlock, range.end); ++key) {
      keys.enqueue(key, 0, head_size, queue);
      values.enqueue(key, 0, head_size, queue);
    }
    PrefetchQueue::Pending prefetches = queue.take();

    for (int row = 0; row < tile.rows; row += kStripWidth) {
      const int width = strip_width(row, tile.rows), last_row = row + width - 1;
      const int needed = lesser(count, states.end[last_row] - first);
      if (needed <= 0 || states.begin[row] >= first + count) continue;
      const int padded = round_up(needed, kKeyGrain);
      const bool is_masked =
          padded > needed || states.begin[last_row] > first || states.end[row] < first + needed;

      float* outputs = workspace.outputs + row * channels;
      multiply_panel<Dot, kPanelPitch>(
          {workspace.keys, 1, needed, words, workspace.queries + row * words, width, workspace.scores, false},
          prefetches);
      std::memset(workspace.scores + needed * width, 0, (padded - needed) * width * sizeof(float));
      weigh_strip<Dot>(scorer, {row, width, first, padded, first + needed, is_masked}, head_size, states,
                       outputs, workspace);
      multiply_panel<Dot, 1>({workspace.values, value_pitch, head_size, padded / Dot::kValues,
                              workspace.weights, width, outputs, true},
                             prefetches);
    }
  }

  for (int row = 0; row < tile.rows; row += kStripWidth) {
    unpack_sums(workspace.outputs + row * channels, strip_width(row, tile.rows), head_size,
                lesser(kStripWidth, tile.rows - row), out.values(row), out.pitch());
  }
  for (int row = 0; row < tile.rows; ++row) {
    out.max(row) = states.max[row];
    out.sum(row) = states.sum[row];
  }
}
