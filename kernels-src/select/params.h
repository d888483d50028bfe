#pragma once

#include "arch/context.h"

namespace lanewise {

inline constexpr int kMaxTopK = 2048;
inline constexpr int kMaxIndexerHeadSize = 256;
inline constexpr int64_t kMaxSelectCount = int64_t{1} << 30;  // Of rows, columns, queries times heads, keys.

struct TopKParams {
  Floats x;        // [rows, columns], with columns contiguous and no alignment.
  int64_t stride;  // In elements.
  int rows, columns, k;

  void* values;      // [rows, k], in x's dtype.
  int32_t* indices;  // [rows, k]
};

// scores[b, s, n] = scale * sum over h of weights[b, s, h] * relu(q[b, s, h] . k[b, n])
struct IndexerParams {
  DType dtype;
  const void* q;                     // [batch, queries, heads, head_size], contiguous and 16-byte aligned.
  const void* k;                     // [batch, keys, head_size], each key on a 16-byte boundary.
  int64_t batch_stride, key_stride;  // Of k, in elements.
  const float* weights;              // [batch, queries, heads]
  Indices visible;                   // [batch, queries]. Keys from this one on score -inf.
  int batch, queries, keys, heads;
  int head_size;  // A multiple of 8.
  float scale;

  float* scores;  // [batch, queries, keys]

  // `token` counts queries across the batch.
  LANEWISE_INLINE int visible_keys(int64_t token) const {
    return visible.data ? static_cast<int>(clamped<int64_t>(visible[token], 0, keys)) : keys;
  }
};

Status topk(const TopKParams& params, const cpu::Context& context);
Status topk(const TopKParams& params, const gpu::Context& context);
Status indexer_scores(const IndexerParams& params, const cpu::Context& context);
Status indexer_scores(const IndexerParams& params, const gpu::Context& context);

}  // namespace lanewise
