// What the forward and backward passes share when rows lie across the lanes: packing, and tiles of scores.

template <class Dot>
void pack_rows(GatheredRows source, int lanes, uint32_t* micropanels) {
  const int words = words_for<Dot>(source.length);
  for (int row = 0; row < lanes; row += kRegisterTileWidth)
    pack_micropanel<Dot>(source, row, register_tile_width(row, lanes), 0, words, micropanels + row * words);
}

// For a product over the channels. A head that is wider than a panel fills several.
template <class Dot>
void pack_block_k_major(const AttentionParams& params, const void* const* list, int count, uint32_t* panel) {
  with_rows(params, list, [&](auto source) {
    const int words = words_for<Dot>(source.length);
    for (int first = 0; first < words; first += kPanelWords, panel += kKeyPanelSize)
      pack_k_major<Dot>(source, 0, count, first * Dot::kValues, lesser(kPanelWords, words - first), panel);
  });
}

// For a product over the keys.
template <class Dot>
void pack_block_mn_major(const AttentionParams& params, const void* const* list, int count, uint32_t* panel) {
  with_rows(params, list, [&](auto source) {
    pack_mn_major<Dot>(source, 0, count, 0, source.length, panel, word_pitch_for(source.length));
  });
}

inline PrefetchQueue::Pending enqueue_next_block(const AttentionParams& params, const KeyWalk& walk,
                                                 PrefetchQueue& queue) {
  for (int key = kKeyBlock; key < 2 * kKeyBlock && walk.keys[key] != kZeroRow; ++key) {
    queue.add(address_of(walk.keys[key], 0), params.head_size * params.kv_element_bytes());
    queue.add(address_of(walk.values[key], 0), params.head_size * params.kv_element_bytes());
  }
  return queue.take();
}

// One register tile's width of rows, against a block of keys. Its arrays are [key][width].
template <class Dot>
struct ScoreTile {
  const AttentionParams& params;
  const KeyWalk& walk;
  int row, width;
  Visibility visibility;
  int keys;  // Up to the last visible one, rounded up to a whole vector of words.

  ScoreTile(const AttentionParams& params, const KeyWalk& walk, int row, int lanes)
      : params(params),
        walk(walk),
        row(row),
        width(register_tile_width(row, lanes)),
        visibility(walk.visibility_of(row, width)),
        keys(round_up(visibility.keys, Dot::kValues * kLanes)) {}

  // Whether a score is just the product times the scale.
  bool is_plain() const {
    return visibility.is_uniform && keys == visibility.keys && !walk.has_bias && !params.alibi.slopes &&
           params.softcap == 0;
  }

  // products[key][row] = panel[key] . rows[row]
  void multiply_over_channels(const uint32_t* panel, const uint32_t* rows, float* products,
                              PrefetchQueue::Pending& prefetches) const {
    const int words = words_for<Dot>(params.head_size);
    for (int first = 0; first < words; first += kPanelWords, panel += kKeyPanelSize) {
      multiply_panel<Dot, kPanelPitch>({panel, 1, visibility.keys, lesser(kPanelWords, words - first),
                                        rows + row * words + first * width, width, products, first > 0},
                                       prefetches);
    }
    std::memset(products + visibility.keys * width, 0, (keys - visibility.keys) * width * sizeof(float));
  }

  // sums[channel][row] += panel[key][channel] * probs[key][row]
  void multiply_over_keys(const uint32_t* panel, const uint32_t* probs, float* sums,
                          PrefetchQueue::Pending& prefetches) const {
    const int size = params.head_size;
    multiply_panel<Dot, 1>({panel, word_pitch_for(size), size, keys / Dot::kValues, probs, width, sums, true},
                           prefetches);
  }

  // The mask's and ALiBi's, summed. Null if there are none.
  const float* pack_biases(float* biases) const {
    if (walk.has_bias)
      pack_micropanel<FloatDot>(walk.biases(), row, width, 0, keys, reinterpret_cast<uint32_t*>(biases));
    if (!params.alibi.slopes) return walk.has_bias ? biases : nullptr;
    for (int key = 0; key < keys; ++key) {
      for (int lane = 0; lane < width; lane += kLanes) {
        float* at = biases + key * width + lane;
        store(at, (walk.has_bias ? load(at) : F32{}) + rounded(walk.alibi_of_rows(key, row + lane)));
      }
    }
    return biases;
  }

  // Zeroes the values that dropout drops, and scales the others.
  void drop(float* values) const {
    for (int key = 0; key < keys; ++key) {
      for (int lane = 0; lane < width; lane += kLanes) {
        float* at = values + key * width + lane;
        store(at, walk.dropout->keeps_rows(key, row + lane) ? load(at) * params.value_scale : F32{});
      }
    }
  }

  // The same on a micropanel, without the scale.
  void drop_packed(uint32_t* probs) const {
    for (int word = 0; word < keys / Dot::kValues; ++word) {
      for (int lane = 0; lane < width; lane += kLanes) {
        U32 kept = U32(walk.dropout->keeps_rows(k_of<Dot>(word), row + lane));
        if constexpr (Dot::kValues == 2) {
          const U32 partner = U32(walk.dropout->keeps_rows(k_of<Dot>(word) + kLanes, row + lane));
          kept = Dot::join(F32(kept), F32(partner << 16));
        }
        store(probs + word * width + lane, load<U32>(probs + word * width + lane) & kept);
      }
    }
  }

  LANEWISE_INLINE I32 sees(int key, int lane) const {
    return (load<U32>(walk.seen[key / kWordBits] + row + lane) & 1u << key % kWordBits) != 0;
  }
};

// Sums over the keys for every row of a tile, as [channel][width] for each register tile's rows.
struct ChannelSums {
  float* data;
  int head_size, lanes;

  float* micropanel(int row) const { return data + row * round_up(head_size, kTileSums); }
  void clear() const { std::memset(data, 0, (micropanel(lanes) - data) * sizeof(float)); }

  void unpack(int rows, PartialRows out) const {
    for (int row = 0; row < rows; row += kRegisterTileWidth) {
      unpack_sums(micropanel(row), register_tile_width(row, lanes), head_size,
                  lesser(kRegisterTileWidth, rows - row), out.values(row), out.pitch());
    }
  }
};
