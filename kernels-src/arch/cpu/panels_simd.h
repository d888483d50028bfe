// The register-blocked matrix product behind large matmuls and attention prefill:
//
//     sums[row][token] += panel[row][word] * strip[word][token], summed over words.
//
// Tokens lie across the lanes, and the panel (weights, keys or values) is broadcast a word at a time. So the
// large operand never needs a transpose, whichever way it is stored. A word is one f32, or two bf16 values
// whose places along the depth are kLanes apart.

struct FloatDot {
  static constexpr int kValues = 1;

  LANEWISE_INLINE static F32 add(U32 a, U32 b, F32 sums) { return mul_add(F32(a), F32(b), sums); }
};

// Only an instruction set with kHasPairDot defines it.
struct PairDot;
using Bf16Dot = std::conditional_t<kHasPairDot, PairDot, FloatDot>;

inline constexpr int kTileSums = kRegisters * 3 / 4;
inline constexpr int kStripWidth = kRegisters / 8 * kLanes;
static_assert(kTileRowsMultiple % kTileSums == 0 && kStripWidth <= kMaxStripWidth);

// The width of the strip that starts at token `first`: only the last is narrow.
LANEWISE_INLINE int strip_width(int first, int tokens) {
  return lesser(kStripWidth, round_up(tokens - first, kLanes));
}

// The words that `depth` values take, with zeros up to a whole vector.
template <class Dot>
LANEWISE_INLINE int words_for(int depth) {
  return ceil_div(depth, Dot::kValues * kLanes) * kLanes;
}

// Where the first value of a word lies along the depth.
template <class Dot>
LANEWISE_INLINE int depth_of(int word) {
  return word + (Dot::kValues - 1) * (word & -kLanes);
}

template <class Dot>
LANEWISE_INLINE U32 load_words(const GatheredLines& lines, int line, int at) {
  if constexpr (Dot::kValues == 1) {
    return U32(lines.load(line, at));
  } else {
    return Dot::join(lines.load(line, at), lines.load(line, at + kLanes));
  }
}

// Makes strip[word][token] from the lines [first_line, first_line + width), from value `first` on.
template <class Dot>
void pack_strip(GatheredLines lines, int first_line, int width, int first, int words, uint32_t* strip) {
  for (int token = 0; token < width; token += kLanes) {
    const int count = lines.count - first_line - token;
    for (int word = 0; word < words; word += kLanes) {
      U32 square[kLanes];
      for (int i = 0; i < kLanes; ++i) {
        square[i] =
            i < count ? load_words<Dot>(lines, first_line + token + i, first + word * Dot::kValues) : U32{};
      }
      transpose(square);
      LANEWISE_UNROLL
      for (int i = 0; i < kLanes; ++i) store(strip + (word + i) * width + token, square[i]);
    }
  }
}

// Writes the words of a line from value `first` on, up to a whole block.
template <class Dot, class Lines>
LANEWISE_INLINE void pack_line(const Lines& lines, int line, int first, int words, uint32_t* to) {
  for (int word = 0; word < words; word += kBlockValues / Dot::kValues) {
    const Block block = lines.block(line, first + word * Dot::kValues);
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

// Makes panel[row * kPanelPitch + word] from `rows` lines that run along the depth, from value `first` on.
template <class Dot, class Lines>
void pack_lines_as_rows(const Lines lines, int first_line, int rows, int first, int words, uint32_t* panel) {
  for (int row = 0; row < rows; ++row)
    pack_line<Dot>(lines, first_line + row, first, words, panel + row * kPanelPitch);
  for (int row = rows; row % kTileSums != 0; ++row) std::memset(panel + row * kPanelPitch, 0, 4 * words);
}

// The least pitch of a panel whose lines run across its rows.
constexpr int word_pitch_for(int rows) { return round_up(round_up(rows, kTileSums), kBlockValues); }

// Makes panel[word * pitch + row] from `depth` lines that run across the rows, from value `first` on.
template <class Dot, class Lines>
void pack_lines_as_depth(const Lines lines, int first_line, int depth, int first, int rows, uint32_t* panel,
                         int pitch) {
  for (int word = 0; word < words_for<Dot>(depth); ++word, panel += pitch) {
    const int low = depth_of<Dot>(word), high = low + kLanes;
    int row = 0;
    for (; row < rows && low < depth; row += kBlockValues) {
      const Block block = lines.block(first_line + low, first + row);
      if constexpr (Dot::kValues == 1) {
        LANEWISE_UNROLL
        for (int v = 0; v < kBlockVectors; ++v) store(panel + row + v * kLanes, block.vectors[v]);
      } else {
        const Block partner = high < depth ? lines.block(first_line + high, first + row) : Block{};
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
  const uint32_t* strip;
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
  constexpr int kWordsPerPrefetch = kRegisters == 16 ? 2 : 1;  // A small tile has less time to hide one in.
  for (int row = 0; row < product.rows; row += kRows) {
    F32 tile[kRows][kVectors];
    LANEWISE_UNROLL
    for (int i = 0; i < kTileSums; ++i) tile[i / kVectors][i % kVectors] = F32{};

    const uint32_t* panel = product.panel + row * kRowPitch;
    const uint32_t* strip = product.strip;
    const uint32_t* const end = strip + product.words * kWidth;
    do {
      pending.issue();
      LANEWISE_UNROLL
      for (int i = 0; i < kWordsPerPrefetch; ++i, panel += word_pitch, strip += kWidth) {
        U32 tokens[kVectors];
        LANEWISE_UNROLL
        for (int v = 0; v < kVectors; ++v) tokens[v] = load<U32>(strip + v * kLanes);
        LANEWISE_UNROLL
        for (int r = 0; r < kRows; ++r) {
          const U32 word = splat(panel[r * kRowPitch]);
          LANEWISE_UNROLL
          for (int v = 0; v < kVectors; ++v) tile[r][v] = Dot::add(word, tokens[v], tile[r][v]);
          keep_order();
        }
      }
    } while (strip != end);

    // Each call sums from zero, so rounding errors grow with the number of panels, not with the depth.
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

// A narrow strip gets a taller tile, so that there are always enough sums in flight.
template <class Dot, int kRowPitch, int kVectors = kStripWidth / kLanes>
LANEWISE_INLINE void multiply_panel(const PanelProduct& product, PrefetchQueue::Pending& prefetches) {
  if constexpr (kVectors > 1) {
    if (product.width < kVectors * kLanes)
      return multiply_panel<Dot, kRowPitch, kVectors - 1>(product, prefetches);
  }
  multiply_tiles<Dot, kRowPitch, kVectors>(product, prefetches);
}

// out[token][row] = sums[row][token] for the first `tokens` of a strip, and rows up to whole vectors.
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
