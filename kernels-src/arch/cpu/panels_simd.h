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

template <class Dot, class Lines>
LANEWISE_INLINE U32 load_words(const Lines& lines, int line, int at) {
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

// Makes panel[row * kPanelPitch + word] from `rows` lines that run along the depth, from value `first` on.
template <class Dot, class Lines>
void pack_lines_as_rows(Lines lines, int first_line, int rows, int first, int words, uint32_t* panel) {
  for (int row = 0; row < rows; ++row) {
    for (int word = 0; word < words; word += kLanes) {
      store(panel + row * kPanelPitch + word,
            load_words<Dot>(lines, first_line + row, first + word * Dot::kValues));
    }
  }
  for (int row = rows; row % kTileSums != 0; ++row) std::memset(panel + row * kPanelPitch, 0, 4 * words);
}

// Makes panel[word * pitch + row] from `depth` lines that run across the rows, from value `first` on.
template <class Dot, class Lines>
void pack_lines_as_depth(Lines lines, int first_line, int depth, int first, int rows, uint32_t* panel,
                         int pitch) {
  for (int word = 0; word < words_for<Dot>(depth); ++word) {
    const int low = depth_of<Dot>(word), high = low + kLanes;
    for (int row = 0; row < round_up(rows, kTileSums); row += kLanes) {
      const F32 values = low < depth ? lines.load(first_line + low, first + row) : F32{};
      if constexpr (Dot::kValues == 1) {
        store(panel + word * pitch + row, values);
      } else {
        const F32 partners = high < depth ? lines.load(first_line + high, first + row) : F32{};
        store(panel + word * pitch + row, Dot::join(values, partners));
      }
    }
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
__attribute__((noinline)) void multiply_tiles(const PanelProduct& product) {
  constexpr int kRows = kTileSums / kVectors, kWidth = kVectors * kLanes;
  for (int row = 0; row < product.rows; row += kRows) {
    F32 tile[kRows][kVectors];
    LANEWISE_UNROLL
    for (int i = 0; i < kTileSums; ++i) tile[i / kVectors][i % kVectors] = F32{};

    const uint32_t* panel = product.panel + row * kRowPitch;
    const uint32_t* strip = product.strip;
    const uint32_t* const end = strip + product.words * kWidth;
    do {
      U32 tokens[kVectors];
      LANEWISE_UNROLL
      for (int v = 0; v < kVectors; ++v) tokens[v] = load<U32>(strip + v * kLanes);
      LANEWISE_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const U32 word = splat(panel[r * kRowPitch]);
        LANEWISE_UNROLL
        for (int v = 0; v < kVectors; ++v) tile[r][v] = Dot::add(word, tokens[v], tile[r][v]);
      }
      panel += product.word_pitch;
      strip += kWidth;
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
}

// A narrow strip gets a taller tile, so that there are always enough sums in flight.
template <class Dot, int kRowPitch, int kVectors = kStripWidth / kLanes>
LANEWISE_INLINE void multiply_panel(const PanelProduct& product) {
  if constexpr (kVectors > 1) {
    if (product.width < kVectors * kLanes) return multiply_panel<Dot, kRowPitch, kVectors - 1>(product);
  }
  multiply_tiles<Dot, kRowPitch, kVectors>(product);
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
