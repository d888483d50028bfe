// Rotary embedding of the queries and new keys of a call that appends to a cache.
#pragma once

#include "attention/params.h"

namespace lanewise {

struct CacheRotaryParams {
  struct Heads {
    HeadRows in;
    void* out;  // [batch, tokens, heads, head_size], contiguous.
    int tokens, heads;
    bool advances;  // Token i is at its sequence's length plus i. Otherwise all are at that length.
  };

  // Two channels that turn together, or that pass through if their pair has no angle.
  struct Pair {
    int first, second;
  };

  DType dtype;
  int batch, head_size;
  Heads q, k;  // Each has at most kMaxAttentionTokens rows.

  Indices lengths;  // [batch]. Without it, every sequence has `length`.
  int length;
  Floats cos, sin;  // [positions, angles], with at least one position and at most head_size / 2 angles.
  int positions, angles;
  bool interleaved;

  LANEWISE_INLINE int rows_of(const Heads& heads) const { return batch * heads.tokens * heads.heads; }

  // Where a token's angles start. Only padding and tokens past the cache's capacity are clamped.
  LANEWISE_INLINE int64_t first_angle(const Heads& heads, int sequence, int token) const {
    const int64_t start = clamped<int64_t>(lengths.data ? lengths[sequence] : length, 0, positions);
    return lesser<int64_t>(start + (heads.advances ? token : 0), positions - 1) * angles;
  }

  LANEWISE_INLINE Pair pair(int i) const {
    return interleaved || i >= angles ? Pair{2 * i, 2 * i + 1} : Pair{i, i + angles};
  }
};

Status cache_rotary(const CacheRotaryParams& params, const cpu::Context& context);
Status cache_rotary(const CacheRotaryParams& params, const gpu::Context& context);

}  // namespace lanewise
