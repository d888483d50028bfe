// The passes of hyper-connections over the residual. Compiled once for each instruction set.
#include "arch/cpu/exp_simd.h"

// Adds the dot products of kTokens tokens with each row of fn, over `count` values from `at`. `runs` holds
// those values of the tokens, in f32.
template <int kTokens>
void project_runs(const MixParams& params, const MixRun* runs, int at, int count, MixSums* sums) {
  constexpr int kRows = 4;
  for (int first = 0; first < params.outputs; first += kRows) {
    const float* rows[kRows];
    for (int r = 0; r < kRows; ++r)
      rows[r] = params.fn + int64_t{lesser(first + r, params.outputs - 1)} * params.x.token_size() + at;
    F32 tile[kRows][kTokens] = {};
    for (int i = 0; i < count; i += kLanes) {
      LANEWISE_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const F32 weights = load_floats(DType::kF32, rows[r], i, count);
        LANEWISE_UNROLL
        for (int t = 0; t < kTokens; ++t) tile[r][t] = mul_add(weights, load(runs[t] + i), tile[r][t]);
      }
    }
    LANEWISE_UNROLL
    for (int i = 0; i < kRows * kTokens; ++i) {
      if (first + i / kTokens < params.outputs)
        sums[i % kTokens].products[first + i / kTokens] += sum_of_lanes(tile[i / kTokens][i % kTokens]);
    }
  }
}

// At most kMixTokens tokens share each run of fn while it is in cache.
inline void project_tokens(const MixParams& params, int64_t first, int tokens, MixSums* sums) {
  constexpr int kTileTokens = 3;
  const int token_size = params.x.token_size();
  alignas(F32) MixRun runs[kMixTokens];
  for (int at = 0; at < token_size; at += kMixRunValues) {
    const int count = lesser(kMixRunValues, token_size - at);
    for (int t = 0; t < tokens; ++t) {
      const void* x = element_at(params.x.data, params.x.dtype, (first + t) * token_size + at);
      F32 squares{};
      for (int i = 0; i < count; i += kLanes) {
        const F32 values = load_floats(params.x.dtype, x, i, count);
        store(runs[t] + i, values);
        squares = mul_add(values, values, squares);
      }
      sums[t].squares += sum_of_lanes(squares);
    }
    int t = 0;
    for (; t + kTileTokens <= tokens; t += kTileTokens)
      project_runs<kTileTokens>(params, runs + t, at, count, sums + t);
    for (; t < tokens; ++t) project_runs<1>(params, runs + t, at, count, sums + t);
  }
}

// Loads a vector from one stream of one token, in a tensor that is shaped as x.
LANEWISE_INLINE F32 load_stream(const Residual& x, const void* data, int64_t token, int stream, int at) {
  const int64_t start = (token * x.streams + stream) * x.hidden;
  return load_floats(x.dtype, data, start + at, start + x.hidden);
}

inline void collapse_token(const CollapseParams params, int64_t token) {
  const Residual x = params.x;
  for (int at = 0; at < x.hidden; at += kLanes) {
    F32 sum{};
    for (int i = 0; i < x.streams; ++i) {
      const F32 weight = params.gates ? sigmoid(load_stream(x, params.gates, token, i, at))
                                      : splat(params.pre[token * x.streams + i]);
      sum = mul_add(weight, load_stream(x, x.data, token, i, at), sum);
    }
    store_floats(x.dtype, params.out, token * x.hidden + at, (token + 1) * x.hidden, sum * params.scale);
  }
}

inline void expand_token(const ExpandParams params, int64_t token) {
  const Residual x = params.x;
  const int64_t row = token * x.streams;
  for (int at = 0; at < x.hidden; at += kLanes) {
    F32 sources[kMaxStreams];
    for (int i = 0; i < x.streams; ++i) sources[i] = load_stream(x, x.data, token, i, at);
    const F32 y = load_floats(x.dtype, params.y, token * x.hidden + at, (token + 1) * x.hidden);
    for (int j = 0; j < x.streams; ++j) {
      F32 sum = params.comb ? F32{} : sources[j];
      for (int i = 0; params.comb && i < x.streams; ++i)
        sum = mul_add(splat(params.comb[(row + i) * x.streams + j]), sources[i], sum);
      store_floats(x.dtype, params.out, (row + j) * x.hidden + at, (row + j + 1) * x.hidden,
                   mul_add(splat(params.post[row + j]), y, sum));
    }
  }
}
