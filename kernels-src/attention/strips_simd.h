// What the forward and backward passes share when rows lie across the lanes: packing, and a strip's scores.

template <class Dot>
void pack_rows(GatheredLines lines, int lanes, uint32_t* strips) {
  const int words = words_for<Dot>(lines.length);
  for (int row = 0; row < lanes; row += kStripWidth)
    pack_strip<Dot>(lines, row, strip_width(row, lanes), 0, words, strips + row * words);
}

// For a product over the channels.
template <class Dot>
void pack_block_as_rows(const AttentionParams& params, const void* const* list, int count, uint32_t* panel) {
  with_lines(params, list, [&](auto lines) {
    pack_lines_as_rows<Dot>(lines, 0, count, 0, words_for<Dot>(lines.length), panel);
  });
}

// For a product over the keys.
template <class Dot>
void pack_block_as_depth(const AttentionParams& params, const void* const* list, int count, uint32_t* panel) {
  with_lines(params, list, [&](auto lines) {
    pack_lines_as_depth<Dot>(lines, 0, count, 0, lines.length, panel, word_pitch_for(lines.length));
  });
}

inline PrefetchQueue::Pending enqueue_next_block(const AttentionParams& params, const KeyWalk& walk,
                                                 PrefetchQueue& queue) {
  for (int key = kKeyBlock; key < 2 * kKeyBlock && walk.keys[key] != kZeroLine; ++key) {
    queue.add(address_of(walk.keys[key], 0), params.head_size * size_of(params.dtype));
    queue.add(address_of(walk.values[key], 0), params.head_size * size_of(params.dtype));
  }
  return queue.take();
}

// A strip of rows against a block of keys. Its arrays are [key][width].
template <class Dot>
struct StripBlock {
  const AttentionParams& params;
  const KeyWalk& walk;
  int row, width;
  Sight sight;
  int keys;  // Those in sight, and then hidden ones up to a whole vector of words.

  StripBlock(const AttentionParams& params, const KeyWalk& walk, int row, int lanes)
      : params(params),
        walk(walk),
        row(row),
        width(strip_width(row, lanes)),
        sight(walk.sight_of(row, width)),
        keys(round_up(sight.keys, Dot::kValues * kLanes)) {}

  // Whether a score is just the product times the scale.
  bool is_plain() const {
    return sight.is_uniform && keys == sight.keys && !walk.has_bias && params.softcap == 0;
  }

  // products[key][row] = panel[key] . rows[row]
  void multiply_over_channels(const uint32_t* panel, const uint32_t* rows, float* products,
                              PrefetchQueue::Pending& prefetches) const {
    const int words = words_for<Dot>(params.head_size);
    multiply_panel<Dot, kPanelPitch>(
        {panel, 1, sight.keys, words, rows + row * words, width, products, false}, prefetches);
    std::memset(products + sight.keys * width, 0, (keys - sight.keys) * width * sizeof(float));
  }

  // sums[channel][row] += panel[key][channel] * weights[key][row]
  void multiply_over_keys(const uint32_t* panel, const uint32_t* weights, float* sums,
                          PrefetchQueue::Pending& prefetches) const {
    const int size = params.head_size;
    multiply_panel<Dot, 1>(
        {panel, word_pitch_for(size), size, keys / Dot::kValues, weights, width, sums, true}, prefetches);
  }

  // Null if there are none.
  const float* pack_biases(float* biases) const {
    if (!walk.has_bias) return nullptr;
    pack_strip<FloatDot>(walk.biases(), row, width, 0, keys, reinterpret_cast<uint32_t*>(biases));
    return biases;
  }

  LANEWISE_INLINE I32 sees(int key, int lane) const {
    return (load<U32>(walk.seen[key / kWordBits] + row + lane) & 1u << key % kWordBits) != 0;
  }
};

// Sums over the keys, for every row of a tile, in strips of [channel][width].
struct ChannelSums {
  float* data;
  int head_size, lanes;

  float* strip(int row) const { return data + row * round_up(head_size, kTileSums); }
  void clear() const { std::memset(data, 0, (strip(lanes) - data) * sizeof(float)); }

  void unpack(int rows, PartialRows out) const {
    for (int row = 0; row < rows; row += kStripWidth) {
      unpack_sums(strip(row), strip_width(row, lanes), head_size, lesser(kStripWidth, rows - row),
                  out.values(row), out.pitch());
    }
  }
};
