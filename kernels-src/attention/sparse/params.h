#pragma once

#include "attention/params.h"

namespace lanewise {

inline constexpr int kMaxSparseHeadSize = 512;

// Each query attends to its own list of rows. A row is both key and value, for every head.
struct SparseAttentionParams {
  DType dtype;
  HeadRows q, out;  // out is contiguous.
  HeadRows kv;      // With one head.
  Indices indices;  // [batch, queries, listed]. One outside [0, rows) is skipped, and a repeat counts again.
  int batch, queries, heads, rows, listed;
  int head_size;  // A multiple of 8.
  float scale;
  Floats sinks;  // [heads]

  // `token` counts queries across the batch. Gives -1 for an entry that is skipped.
  LANEWISE_INLINE int row_at(int64_t token, int entry) const {
    const int64_t row = indices[token * listed + entry];
    return row >= 0 && row < rows ? static_cast<int>(row) : -1;
  }
};

Status sparse_attention(const SparseAttentionParams& params, const cpu::Context& context);
Status sparse_attention(const SparseAttentionParams& params, const gpu::Context& context);

}  // namespace lanewise
