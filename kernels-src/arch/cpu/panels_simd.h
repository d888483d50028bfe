// The GEMM microkernel and its packing, behind large matmuls and attention prefill:
//
//     sums[row][token] += panel[row][word] * micropanel[word][token], summed over words.
//
// The panel is the packed large operand: weights, keys or values. A micropanel is the packed small one, as
// wide as a register tile. Tokens lie across the SIMD lanes, and the panel is broadcast a word at a time, so
// it needs no transpose whichever way it is stored. A word is one f32, or two bf16 values that are kLanes
// apart along K.

struct FloatDot {
  static constexpr int kValues = 1;

  LANEWISE_INLINE static F32 add(U32 a, U32 b, F32 sums) { return mul_add(F32(a), F32(b), sums); }
};

// Only an instruction set with kHasPairDot defines it.
struct PairDot;
using Bf16Dot = std::conditional_t<kHasPairDot, PairDot, FloatDot>;

// A register tile is kTileSums vectors of accumulators, and covers up to kRegisterTileWidth tokens.
inline constexpr int kTileSums = kRegisters * 3 / 4;
inline constexpr int kRegisterTileWidth = kRegisters / 8 * kLanes;
static_assert(kTileRowsMultiple % kTileSums == 0 && kRegisterTileWidth <= kMaxRegisterTileWidth);

// The width of the register tile that starts at token `first`. Only the last one is narrower.
LANEWISE_INLINE int register_tile_width(int first, int tokens) {
  return lesser(kRegisterTileWidth, round_up(tokens - first, kLanes));
}

// How many words `size_k` values take, padded with zeros to a whole vector.
template <class Dot>
LANEWISE_INLINE int words_for(int size_k) {
  return ceil_div(size_k, Dot::kValues * kLanes) * kLanes;
}

// The k of a word's first value.
template <class Dot>
LANEWISE_INLINE int k_of(int word) {
  return word + (Dot::kValues - 1) * (word & -kLanes);
}

template <class Dot>
LANEWISE_INLINE U32 load_words(const GatheredRows& source, int source_row, int at) {
  if constexpr (Dot::kValues == 1) {
    return U32(source.load(source_row, at));
  } else {
    return Dot::join(source.load(source_row, at), source.load(source_row, at + kLanes));
  }
}

// Packs micropanel[word][token] from `width` rows of the source, and from their value `first` on.
template <class Dot>
void pack_micropanel(GatheredRows source, int first_source_row, int width, int first, int words,
                     uint32_t* micropanel) {
  for (int token = 0; token < width; token += kLanes) {
    const int count = source.count - first_source_row - token;
    for (int word = 0; word < words; word += kLanes) {
      U32 square[kLanes];
      for (int i = 0; i < kLanes; ++i) {
        square[i] = i < count
                        ? load_words<Dot>(source, first_source_row + token + i, first + word * Dot::kValues)
                        : U32{};
      }
      transpose(square);
      LANEWISE_UNROLL
      for (int i = 0; i < kLanes; ++i) store(micropanel + (word + i) * width + token, square[i]);
    }
  }
}

// Packs one source row from value `first` on, rounded up to a whole block.
template <class Dot, class Source>
LANEWISE_INLINE void pack_row(const Source& source, int source_row, int first, int words, uint32_t* to) {
  for (int word = 0; word < words; word += kBlockValues / Dot::kValues) {
    const Block block = source.block(source_row, first + word * Dot::kValues);
    LANEWISE_UNROLL
    for (int v = 0; v < kBlockVectors / Dot::kValues; ++v) {
      if constexpr (Dot::kValues == 1) {
        store(to + word + v * kLanes, block.vectors[v]);
      } else {
        store(to + word + v * kLanes, Dot::join(block.vectors[2 * v], block.vectors[2 * v + 1]));
      }
    }
  }
}

// Packs panel[row * kPanelPitch + word] from a source whose rows run along K, from value `first` on.
template <class Dot, class Source>
void pack_k_major(const Source source, int first_source_row, int rows, int first, int words,
                  uint32_t* panel) {
  for (int row = 0; row < rows; ++row)
    pack_row<Dot>(source, first_source_row + row, first, words, panel + row * kPanelPitch);
  for (int row = rows; row % kTileSums != 0; ++row) std::memset(panel + row * kPanelPitch, 0, 4 * words);
}

// The least pitch that pack_mn_major needs for this many rows.
constexpr int word_pitch_for(int rows) { return round_up(round_up(rows, kTileSums), kBlockValues); }

// Packs panel[word * pitch + row] from a source that has a row for each k, from value `first` on.
template <class Dot, class Source>
void pack_mn_major(const Source source, int first_source_row, int size_k, int first, int rows,
                   uint32_t* panel, int pitch) {
  for (int word = 0; word < words_for<Dot>(size_k); ++word, panel += pitch) {
    const int low = k_of<Dot>(word), high = low + kLanes;
    int row = 0;
    for (; row < rows && low < size_k; row += kBlockValues) {
      const Block block = source.block(first_source_row + low, first + row);
      if constexpr (Dot::kValues == 1) {
        LANEWISE_UNROLL
        for (int v = 0; v < kBlockVectors; ++v) store(panel + row + v * kLanes, block.vectors[v]);
      } else {
        const Block partner = high < size_k ? source.block(first_source_row + high, first + row) : Block{};
        LANEWISE_UNROLL
        for (int v = 0; v < kBlockVectors; ++v)
          store(panel + row + v * kLanes, Dot::join(block.vectors[v], partner.vectors[v]));
      }
    }
    for (; row < round_up(rows, kTileSums); row += kLanes) store(panel + row, U32{});
  }
}

struct PanelProduct {
  const uint32_t* panel;
  int word_pitch;
  int rows, words;
  const uint32_t* micropanel;
  int width;
  float* sums;  // [rows rounded up to kTileSums][width]
  bool accumulate;
};

template <class Dot, int kRowPitch, int kVectors>
__attribute__((noinline)) void multiply_tiles(const PanelProduct& product,
                                              PrefetchQueue::Pending& prefetches) {
  PrefetchQueue::Pending pending = prefetches;
  const int word_pitch = product.word_pitch;
  constexpr int kRows = kTileSums / kVectors, kWidth = kVectors * kLanes;
  // A smaller tile has less work to hide one behind.
  constexpr int kWordsPerPrefetch = kRegisters == 16 ? 2 : 1;
  for (int row = 0; row < product.rows; row += kRows) {
    F32 tile[kRows][kVectors];
    LANEWISE_UNROLL
    for (int i = 0; i < kTileSums; ++i) tile[i / kVectors][i % kVectors] = F32{};

    const uint32_t* panel = product.panel + row * kRowPitch;
    const uint32_t* micropanel = product.micropanel;
    const uint32_t* const end = micropanel + product.words * kWidth;
    do {
      pending.issue();
      LANEWISE_UNROLL
      for (int i = 0; i < kWordsPerPrefetch; ++i, panel += word_pitch, micropanel += kWidth) {
        U32 tokens[kVectors];
        LANEWISE_UNROLL
        for (int v = 0; v < kVectors; ++v) tokens[v] = load<U32>(micropanel + v * kLanes);
        LANEWISE_UNROLL
        for (int r = 0; r < kRows; ++r) {
          const U32 word = splat(panel[r * kRowPitch]);
          LANEWISE_UNROLL
          for (int v = 0; v < kVectors; ++v) tile[r][v] = Dot::add(word, tokens[v], tile[r][v]);
          keep_order();
        }
      }
    } while (micropanel != end);

    // Each call accumulates from zero, so rounding error grows with the number of panels, not with K.
    float* sums = product.sums + row * kWidth;
    const bool accumulate = product.accumulate;
    LANEWISE_UNROLL
    for (int i = 0; i < kTileSums; ++i) {
      const F32 sum = tile[i / kVectors][i % kVectors];
      store(sums + i * kLanes, accumulate ? load(sums + i * kLanes) + sum : sum);
    }
  }
  prefetches = pending;
}

// A narrower register tile is made taller, so that there are always enough independent accumulators.
template <class Dot, int kRowPitch, int kVectors = kRegisterTileWidth / kLanes>
LANEWISE_INLINE void multiply_panel(const PanelProduct& product, PrefetchQueue::Pending& prefetches) {
  if constexpr (kVectors > 1) {
    if (product.width < kVectors * kLanes)
      return multiply_panel<Dot, kRowPitch, kVectors - 1>(product, prefetches);
  }
  multiply_tiles<Dot, kRowPitch, kVectors>(product, prefetches);
}

// Transposes: out[token][row] = sums[row][token], for `tokens` tokens, and rows up to a whole vector.
inline void unpack_sums(const float* sums, int width, int rows, int tokens, float* out, int out_stride) {
  for (int token = 0; token < tokens; token += kLanes) {
    for (int row = 0; row < rows; row += kLanes) {
      F32 square[kLanes];
      for (int i = 0; i < kLanes; ++i)
        square[i] = row + i < rows ? load(sums + (row + i) * width + token) : F32{};
      transpose(square);
      for (int i = 0; i < lesser(kLanes, tokens - token); ++i)
        store(out + (token + i) * out_stride + row, square[i]);
    }
  }
}
