#pragma once

#include "arch/context.h"

namespace lanewise {

inline constexpr int kMaxHeadSize = 256;
inline constexpr int64_t kMaxAttentionTokens = int64_t{1} << 30;  // Also bounds queries times query heads.

// A [batch, token, head, channel] tensor. Strides count elements. Channels are contiguous, and each head's
// row starts on a 16-byte boundary.
struct HeadRows {
  void* data;
  int64_t batch_stride, token_stride, head_stride;
};

struct AttentionParams {
  DType dtype;
  HeadRows q, k, v, out;
  float* lse;  // [batch, query_heads, queries], or [query_heads, queries] when packed. May be null.

  int batch;
  int queries, keys;  // In each sequence, or in all of them when packed. There may be no keys.
  int query_heads, kv_heads;
  int head_size;  // A multiple of 8.

  // Packed sequences: batch + 1 offsets each, and batch strides of 0. The batch may be empty. Offsets are
  // clamped to the tensor, and one below its predecessor makes an empty sequence. Queries before the first
  // offset and after the last belong to no sequence: they are written as rows that see no key.
  Indices query_offsets, key_offsets;
  int max_queries, max_keys;  // Packed only. Hints for choosing a kernel: no result depends on their truth.

  float scale;    // Finite, of either sign.
  float softcap;  // 0 for none.
  // Query i sits at p = i + keys - queries and sees keys p - window_left to p + window_right. Each side is
  // at most kMaxAttentionTokens, or -1 for no bound. Causal attention is window_right = 0.
  int window_left, window_right;
  Floats sinks;  // [query_heads]
};

Status attention_forward(const AttentionParams& params, const cpu::Context& context);
Status attention_forward(const AttentionParams& params, const gpu::Context& context);

}  // namespace lanewise
