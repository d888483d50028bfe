// RMS norm and rotary embedding of a range of tokens. Compiled once for each instruction set.

inline void normalize_rows(const RmsNormParams& params, int64_t begin, int64_t end) {
  const DType dtype = params.dtype;
  const int width = params.width;
  for (int64_t row = begin; row < end; ++row) {
    const void* x = element_at(params.x, dtype, row * params.x_stride);
    void* out = element_at(params.out, dtype, row * width);
    F32 squares{};
    for (int i = 0; i < width; i += kLanes) {
      const F32 values = load_floats(dtype, x, i, width);
      squares = mul_add(values, values, squares);
    }
    const float scale = 1.0f / std::sqrt(sum_of_lanes(squares) / width + params.epsilon);
    for (int i = 0; i < width; i += kLanes) {
      const Floats given = params.weight;
      const F32 weight = given.data ? load_floats(given.dtype, given.data, i, width) : F32{} + 1.0f;
      store_floats(dtype, out, i, width,
                   load_floats(dtype, x, i, width) * scale * (weight + params.weight_offset));
    }
  }
}

inline void rotate_head(const RotaryParams& params, const RotatedHeads& heads, int64_t row, int head) {
  const DType dtype = params.dtype;
  const int half = params.head_size / 2, batch = row / params.tokens, token = row % params.tokens;
  const auto start_of = [&](TokenRows rows) {
    return element_at(rows.data, dtype, rows.start(batch, token, head));
  };
  const void *x = start_of(heads.in), *cos = start_of(params.cos), *sin = start_of(params.sin);
  void* out = element_at(heads.out, dtype, (row * heads.heads + head) * params.head_size);
  for (int i = 0, j = params.second_angles; i < half; i += kLanes, j += kLanes) {
    const int j_end = params.second_angles + half;
    const F32 a = load_floats(dtype, x, i, half), b = load_floats(dtype, x, half + i, 2 * half);
    store_floats(dtype, out, i, half,
                 a * load_floats(dtype, cos, i, half) - b * load_floats(dtype, sin, i, half));
    store_floats(dtype, out, half + i, 2 * half,
                 b * load_floats(dtype, cos, j, j_end) + a * load_floats(dtype, sin, j, j_end));
  }
}

inline void rotate_tokens(const RotaryParams& params, int64_t begin, int64_t end) {
  for (int64_t row = begin; row < end; ++row) {
    for (int head = 0; head < params.q.heads; ++head) rotate_head(params, params.q, row, head);
    for (int head = 0; head < params.k.heads; ++head) rotate_head(params, params.k, row, head);
  }
}
