// Q4_0 weights times int4 activations, in integers. Tokens lie across the lanes, as in the panel product.
// Compiled once for each instruction set.

// One block of kLanes tokens.
struct Int4Block {
  U32 codes[q4_0::kBlockSize / 4];  // Four signed bytes in each lane.
  I32 excess;                       // What the codes' offset of 8 adds to a dot product.
  F32 step;
};

static_assert(sizeof(Int4Block) == kLanes * kInt4BlockBytes);

inline int int4_group_size() { return kLanes; }

// Quantizes the kLanes tokens from `first_token` into one Int4Block for each 32 of k.
inline void quantize_tokens(const Q4MatmulParams& params, int first_token, void* out) {
  const int tokens = lesser(kLanes, params.m - first_token);
  for (int at = 0; at < params.k; at += q4_0::kBlockSize) {
    F32 squares[q4_0::kBlockSize / kLanes][kLanes] = {};
    I32 largest{};  // As integers, magnitudes order with infinity and NaN on top.
    for (int s = 0; s < q4_0::kBlockSize / kLanes; ++s) {
      for (int t = 0; t < tokens; ++t) {
        squares[s][t] =
            load_floats(params.dtype, params.x, (first_token + t) * params.x_stride + at + s * kLanes);
      }
      transpose(squares[s]);
      for (const F32& x : squares[s]) largest = larger(largest, I32(magnitude_of(x)));
    }

    Int4Block block{};
    block.step = largest < 0x7F800000 ? F32(largest) / 7.0f : splat(NAN);
    for (int i = 0; i < q4_0::kBlockSize; ++i) {
      const F32 ratio = block.step > 0.0f ? squares[i / kLanes][i % kLanes] / block.step : F32{};
      constexpr float kRounder = 0x1.8p23f;  // Floats this large are whole numbers, so adding it rounds.
      const I32 code = truncated((-larger(-larger(ratio, splat(-7.0f)), splat(-7.0f)) + kRounder) - kRounder);
      block.codes[i / 4] |= (U32(code) & 0xFF) << 8 * (i % 4);
      block.excess += 8 * code;
    }
    static_cast<Int4Block*>(out)[at / q4_0::kBlockSize] = block;
  }
}

inline void unpack_int4_panel(const Q4MatmulParams& params, int first_column, int first_block, int blocks,
                              Int4Panel& panel) {
  using Bytes = uint8_t __attribute__((vector_size(16)));
  for (int l = 0; l < kInt4PanelColumns; ++l) {
    const uint8_t* raw = params.raw + lesser(first_column + l, params.n - 1) * params.raw_stride +
                         first_block * q4_0::kBlockBytes;
    for (int b = 0; b < blocks; ++b, raw += q4_0::kBlockBytes) {
      const Bytes bytes = load<Bytes>(raw + 2);
      store(panel.nibbles[b][l], bytes & 15);
      store(panel.nibbles[b][l] + 4, bytes >> 4);
      panel.scales[b][l] = from_f16(U16{} + load<uint16_t>(raw))[0];
    }
  }
}

// sums[t][l] = the product of token first_token + t and column first_column + l.
inline void multiply_int4(const Q4MatmulParams& params, const void* quantized, int first_token, int tokens,
                          int first_column, Int4Workspace& workspace) {
  const int64_t row_blocks = params.k / q4_0::kBlockSize;
  const Int4Panel& panel = workspace.panel;
  std::memset(workspace.sums, 0, round_up(tokens, kLanes) * sizeof workspace.sums[0]);
  for (int first = 0; first < row_blocks; first += kInt4PanelBlocks) {
    const int blocks = static_cast<int>(lesser<int64_t>(kInt4PanelBlocks, row_blocks - first));
    unpack_int4_panel(params, first_column, first, blocks, workspace.panel);
    for (int token = 0; token < tokens; token += kLanes) {
      const Int4Block* x =
          static_cast<const Int4Block*>(quantized) + (first_token + token) / kLanes * row_blocks + first;
      for (int column = 0; column < kInt4PanelColumns; column += kLanes) {
        F32 sums[kLanes] = {};
        for (int b = 0; b < blocks; ++b) {
          LANEWISE_UNROLL
          for (int l = 0; l < kLanes; ++l) {
            const I32 dot = dot_bytes(panel.nibbles[b][column + l], x[b].codes) - x[b].excess;
            sums[l] = mul_add(to_float(dot) * panel.scales[b][column + l], x[b].step, sums[l]);
          }
        }
        transpose(sums);
        LANEWISE_UNROLL
        for (int t = 0; t < kLanes; ++t) {
          float* to = &workspace.sums[token + t][column];
          store(to, load(to) + sums[t]);
        }
      }
    }
  }
}
