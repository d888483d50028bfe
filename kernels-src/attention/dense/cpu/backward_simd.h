// The backward pass for one tile of rows: five panel products for each block of keys.
//
//     P = softmax(scores of K Q^T)     dS = P * (V dO^T - delta)     where delta = dO . O
//     dQ += K^T dS                     dK += dS Q                    dV += P dO
//
// Dropout applies to V dO^T, and to the P of dV.

// For each row, P = exp(score - shift) * factor.
struct RowTerms {
  alignas(F32) float shift[kMaxAttentionRows], factor[kMaxAttentionRows], delta[kMaxAttentionRows];
};

// Lanes past the last row get a P of 0. Also writes each row's term of its sink's gradient.
template <class Dot>
void find_row_terms(const RowTile& tile, GatheredRows grads, int lanes, BackwardWorkspace& workspace,
                    RowTerms& terms, float* sink_terms) {
  // A huge lse, as under a finite mask of -1e30, has rounded the log of the sum away. Such a row's maximum
  // and sum are computed again.
  const AttentionParams& params = *tile.params;
  const PartialRows partial{workspace.partial, params.head_size};
  const KeyRange range = tile.keys();
  const TileRows outputs(tile, params.out);
  bool has_partial = false;
  std::fill_n(terms.shift, lanes, INFINITY);
  std::fill_n(terms.factor, lanes, 1.0f);
  std::fill_n(terms.delta, lanes, 0.0f);
  for (int row = 0; row < tile.rows; ++row) {
    const float lse = params.lse[tile.index_of(row)], sink = tile.sink_of(row);
    if (lse != -INFINITY && range.begin < range.end) {
      terms.shift[row] = lse;
      if (std::isfinite(lse) && std::fabs(lse) > kLargestUsefulLse) {
        if (!std::exchange(has_partial, true)) attend_many_rows<Dot>(tile, range, workspace, partial);
        const float max = terms.shift[row] = greater(partial.max(row), sink);
        terms.factor[row] = 1 / (partial.sum(row) * std::exp(partial.max(row) - max) + std::exp(sink - max));
      }
      F32 delta{};
      for (int at = 0; at < params.head_size; at += kLanes)
        delta = mul_add(grads.load(row, at), outputs.source.load(row, at), delta);
      terms.delta[row] = sum_of_lanes(delta);
    }
    if (sink_terms) {
      const float prob = sink == terms.shift[row] ? 1.0f : std::exp(sink - terms.shift[row]);
      sink_terms[tile.index_of(row)] = -prob * terms.factor[row] * terms.delta[row];
    }
  }
}

// Packs micropanels of [word][channel], for a product whose K is the tile's rows.
template <class Dot>
void pack_channels(GatheredRows source, int lanes, uint32_t* micropanels) {
  const auto load_row = [&](int row, int at) { return row < source.count ? source.load(row, at) : F32{}; };
  for (int first = 0; first < source.length; first += kRegisterTileWidth) {
    const int end = first + register_tile_width(first, source.length);
    for (int word = 0; word < lanes / Dot::kValues; ++word) {
      const int row = k_of<Dot>(word);
      for (int at = first; at < end; at += kLanes, micropanels += kLanes) {
        if constexpr (Dot::kValues == 1) {
          store(micropanels, load_row(row, at));
        } else {
          store(micropanels, Dot::join(load_row(row, at), load_row(row + kLanes, at)));
        }
      }
    }
  }
}

// Turns K Q^T into P and V dO^T into dS, in place. dS lacks the scale, which is applied to dQ and dK.
template <bool kPlain, class Dot>
void differentiate_scores(const ScoreTile<Dot> block, const RowTerms& terms, BackwardWorkspace& workspace) {
  const Scorer scorer{block.params.scale, block.params.softcap};
  const float* biases = block.pack_biases(workspace.biases);
  for (int lane = 0; lane < block.width; lane += kLanes) {
    const int row = block.row + lane;
    const F32 shift = load(terms.shift + row), factor = load(terms.factor + row),
              delta = load(terms.delta + row);
    for (int key = 0; key < block.keys; ++key) {
      const int at = key * block.width + lane;
      // The score must be rounded as the forward pass's was, before the shift is subtracted.
      const F32 capped =
          rounded(kPlain ? load(workspace.scores + at) * scorer.scale : scorer(load(workspace.scores + at)));
      const F32 score = !kPlain && biases ? capped + load(biases + at) : capped;
      F32 prob = exp_of_negative(score - shift) * factor;
      F32 grad = prob * (load(workspace.grad_scores + at) - delta);
      if constexpr (!kPlain) {
        const I32 sees = block.sees(key, lane);
        prob = sees ? prob : F32{};
        grad = sees ? grad * scorer.cap_slope(capped) : F32{};
      }
      store(workspace.scores + at, prob);
      store(workspace.grad_scores + at, grad);
    }
  }
}

// Rounds values into a vector of words. With bf16 pairs, each one's second value is `distance` floats on.
template <class Dot>
LANEWISE_INLINE U32 round_to_words(const float* values, int distance) {
  if constexpr (Dot::kValues == 1) {
    return load<U32>(values);
  } else {
    return Dot::round_and_join(load(values), load(values + distance));
  }
}

// Copies a score tile's [key][width] into its part of a panel whose K is the tile's rows.
template <class Dot>
void add_to_panel(const ScoreTile<Dot> block, const float* values, uint32_t* panel) {
  for (int key = 0; key < kKeyBlock; ++key) {
    for (int lane = 0; lane < block.width; lane += Dot::kValues * kLanes) {
      const U32 words =
          key < block.keys ? round_to_words<Dot>(values + key * block.width + lane, kLanes) : U32{};
      store(panel + key * kPanelPitch + (block.row + lane) / Dot::kValues, words);
    }
  }
}

// gradients[key][channel] += panel[key][row] * channels[row][channel], over the rows from `begin` to `end`.
template <class Dot>
void add_key_gradients(const KeyWalk& walk, const uint32_t* panel, const uint32_t* channels, int head_size,
                       int lanes, int begin, int end, float* sums, float* gradients,
                       PrefetchQueue::Pending& prefetches) {
  const int first_word = begin / Dot::kValues, words = (end - begin) / Dot::kValues;
  for (int first = 0; first < head_size; first += kRegisterTileWidth) {
    const int width = register_tile_width(first, head_size);
    const uint32_t* micropanel = channels + first * (lanes / Dot::kValues) + first_word * width;
    multiply_panel<Dot, kPanelPitch>(
        {panel + first_word, 1, walk.count, words, micropanel, width, sums, false}, prefetches);
    for (int key = 0; key < walk.count; ++key) {
      float* key_row = gradients + key * 2 * head_size;
      for (int at = first; walk.is_seen(key) && at < first + width; at += kLanes) {
        const F32 sum =
            load_floats(DType::kF32, key_row, at, head_size) + load(sums + key * width + at - first);
        store_floats(DType::kF32, key_row, at, head_size, sum);
      }
    }
  }
}

template <class Dot>
void differentiate_tile_with(const AttentionBackwardParams& backward, const RowTile& tile,
                             float* key_gradients, float* sink_terms, BackwardWorkspace& workspace) {
  const AttentionParams& params = *tile.params;
  const int lanes = round_up(tile.rows, Dot::kValues * kLanes), head_size = params.head_size;
  TileRows queries(tile, params.q), grads(tile, backward.grad_out);
  RowTerms terms;
  find_row_terms<Dot>(tile, grads.source, lanes, workspace, terms, sink_terms);
  for (int row = 0; row < tile.rows; ++row) {
    if (terms.shift[row] == INFINITY) queries.pointers[row] = grads.pointers[row] = kZeroRow;
  }
  pack_rows<Dot>(queries.source, lanes, workspace.queries);
  pack_rows<Dot>(grads.source, lanes, workspace.grads);
  pack_channels<Dot>(queries.source, lanes, workspace.query_channels);
  pack_channels<Dot>(grads.source, lanes, workspace.grad_channels);
  const ChannelSums grad_q{workspace.outputs, head_size, lanes};
  grad_q.clear();

  PrefetchQueue queue;
  for (KeyWalk walk(tile, tile.keys(), lanes); walk.advance();) {
    pack_block_k_major<Dot>(params, walk.keys, walk.count, workspace.keys);
    pack_block_k_major<Dot>(params, walk.values, walk.count, workspace.value_rows);
    pack_block_mn_major<Dot>(params, walk.keys, walk.count, workspace.values);
    float* gradients = key_gradients + int64_t{walk.first} * 2 * head_size;
    queue.add(address_of(gradients, 0), walk.count * 2 * head_size * sizeof(float));
    PrefetchQueue::Pending prefetches = enqueue_next_block(params, walk, queue);

    int begin = lanes, end = 0;  // The range of rows that see any of the block.
    for (int row = 0; row < lanes; row += kRegisterTileWidth) {
      const ScoreTile<Dot> block(params, walk, row, lanes);
      if (block.keys > 0) {
        begin = lesser(begin, row);
        end = row + block.width;
        block.multiply_over_channels(workspace.keys, workspace.queries, workspace.scores, prefetches);
        block.multiply_over_channels(workspace.value_rows, workspace.grads, workspace.grad_scores,
                                     prefetches);
        if (walk.dropout) block.drop(workspace.grad_scores);
        (block.is_plain() ? differentiate_scores<true, Dot> : differentiate_scores<false, Dot>)(block, terms,
                                                                                                workspace);
        if (walk.dropout) block.drop(workspace.scores);
        for (int word = 0; word < block.keys / Dot::kValues; ++word) {
          for (int lane = 0; lane < block.width; lane += kLanes) {
            const float* grad = workspace.grad_scores + k_of<Dot>(word) * block.width + lane;
            store(workspace.probs + word * block.width + lane,
                  round_to_words<Dot>(grad, kLanes * block.width));
          }
        }
        block.multiply_over_keys(workspace.values, workspace.probs, grad_q.micropanel(row), prefetches);
      }
      add_to_panel(block, workspace.scores, workspace.prob_panel);
      add_to_panel(block, workspace.grad_scores, workspace.grad_score_panel);
    }
    add_key_gradients<Dot>(walk, workspace.grad_score_panel, workspace.query_channels, head_size, lanes,
                           begin, end, workspace.scores, gradients, prefetches);
    add_key_gradients<Dot>(walk, workspace.prob_panel, workspace.grad_channels, head_size, lanes, begin, end,
                           workspace.scores, gradients + head_size, prefetches);
  }

  const PartialRows unpacked{workspace.partial, head_size};
  grad_q.unpack(tile.rows, unpacked);
  for (int row = 0; row < tile.rows; ++row) {
    void* out = tile.row_in(backward.grad_q, row);
    for (int at = 0; at < head_size; at += kLanes) {
      const F32 grad = terms.shift[row] == INFINITY ? F32{} : load(unpacked.values(row) + at) * params.scale;
      store_floats(params.dtype, out, at, head_size, grad);
    }
  }
}

// Writes the tile's dQ, and adds into `key_gradients`, which starts at its sequence's first key.
inline void differentiate_tile(const AttentionBackwardParams& backward, const RowTile& tile,
                               float* key_gradients, float* sink_terms, BackwardWorkspace& workspace) {
  const auto run =
      prefers_pairs(*tile.params) ? differentiate_tile_with<Bf16Dot> : differentiate_tile_with<FloatDot>;
  run(backward, tile, key_gradients, sink_terms, workspace);
}
