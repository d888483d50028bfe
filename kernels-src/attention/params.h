#pragma once

#include "arch/context.h"

namespace lanewise {

inline constexpr int kMaxHeadSize = 256;  // For the backward pass, and for eight-bit attention.
inline constexpr int kMaxForwardHeadSize = 512;
inline constexpr int64_t kMaxAttentionTokens = int64_t{1} << 30;  // Also bounds queries times query heads.

// A [batch, token, head, channel] tensor. Strides count elements. Channels are contiguous, and each head's
// row starts on a 16-byte boundary.
struct HeadRows {
  void* data;
  int64_t batch_stride, token_stride, head_stride;
};

// [batch, query_heads, queries, keys], with keys contiguous and no alignment. Strides count elements, and may
// be 0. A bool keeps where it is true. A float is added after the softcap, and only -inf hides a key.
struct AttentionMask {
  const void* data = nullptr;
  bool is_bool = false;
  DType dtype = DType::kF32;
  int64_t batch_stride = 0, head_stride = 0, query_stride = 0;
};

// A row's lse is max + log_sum, in base 2. Beside a large score or bias, such as -1e9, one f32 would round
// log_sum away, and the backward pass would find probabilities that do not sum to 1.
struct alignas(8) SplitLse {
  float max, log_sum;
};
inline constexpr float kLargestUsefulLse = 1024;  // Up to here it keeps 13 bits after the point.

enum class KvFormat : int32_t { kAsQueries, kE4m3 };

// What an e4m3 key or value is multiplied by: [batch, kv_heads], or null for 1.
struct Descale {
  const float* data = nullptr;
  int64_t batch_stride = 0, head_stride = 0;

  LANEWISE_INLINE float at(int batch, int kv_head) const {
    return data ? data[batch * batch_stride + kv_head * head_stride] : 1.0f;
  }
};

// After the softcap, a score loses its head's slope times the distance from its key to its query's position.
struct Alibi {
  const float* slopes = nullptr;  // [batch, query_heads], or null for none.
  int batch_stride = 0;

  LANEWISE_INLINE float slope(int sequence, int head) const {
    return slopes[int64_t{sequence} * batch_stride + head];
  }
};

// Zeroes probabilities, which still count in their row's sum. attention/dropout.h says which.
struct Dropout {
  const uint32_t* seed = nullptr;  // Two words on the device, or null for no dropout.
  uint32_t threshold = 0;          // The rate, as a share of UINT32_MAX.
};

// k and v as a cache, where `keys` is the most that a sequence can hold.
struct KvCache {
  // [batch]. Sequence b has min(lengths[b] + appended, keys) keys, or none if its length is negative.
  Indices lengths;
  int appended = 0;
  Indices starts;  // [batch]. The keys before a sequence's start are left padding, which nothing reads.
  // [batch, keys / page_size]. With it, the batch of k and v counts pages. A page outside [0, pages) reads as
  // zeros, and drops what is appended to it. Packed sequences see the table as one row: `keys` counts all of
  // it, sequence b starts at key b * (keys / batch), and the key offsets give only its length.
  Indices page_table;
  int page_size = 0, pages = 0;
};

struct AttentionParams {
  DType dtype;
  HeadRows q, k, v, out;
  float* lse;  // [batch, query_heads, queries], or [query_heads, queries] when packed. May be null.
  // Laid out as lse, and null without it. A GPU's backward pass needs it.
  SplitLse* split_lse;

  int batch;
  int queries, keys;  // In each sequence, or in all of them when packed. There may be no keys.
  int query_heads, kv_heads;
  int head_size;  // A multiple of 8.

  // Packed sequences: batch + 1 offsets each, and batch strides of 0. The batch may be empty. Offsets are
  // clamped to the tensor, and one below its predecessor makes an empty sequence. Queries before the first
  // offset and after the last belong to no sequence: they are written as rows that see no key.
  Indices query_offsets, key_offsets;
  int max_queries, max_keys;  // Packed only. They steer the choice of kernel, and may be wrong.

  float scale;    // Finite, of either sign.
  float softcap;  // 0 for none.
  // Query i sits at p = i + keys - queries and sees keys p - window_left to p + window_right. Each side is
  // at most kMaxAttentionTokens, or -1 for no bound. Causal attention is window_right = 0.
  int window_left, window_right;
  Floats sinks;  // [query_heads]

  // Neither goes with packed sequences or a cache. doc_ids is [batch, queries], and needs keys == queries.
  AttentionMask mask;
  Indices doc_ids;
  KvCache cache;
  int splits = 0;            // How many ways the caller wants the keys split, or 0 to choose.
  float value_scale = 1.0f;  // Multiplies the output. The backward pass takes only dropout's 1 / (1 - p).
  Alibi alibi;
  Dropout dropout;  // Not with a cache.

  // e4m3 is for the forward pass, with no packing, mask, documents or dropout. Its rows start on 8-byte
  // boundaries. On a GPU, q may then be e4m3 too, if there are no descales.
  KvFormat kv_format = KvFormat::kAsQueries;
  bool has_e4m3_queries = false;
  Descale k_descale, v_descale;

  LANEWISE_INLINE int kv_element_bytes() const { return kv_format == KvFormat::kE4m3 ? 1 : size_of(dtype); }

  // The tensors' first dimension: packed sequences share one entry.
  LANEWISE_INLINE int tensor_batch() const { return query_offsets.data ? 1 : batch; }
};

// Writes new_k and new_v, [batch, cache.appended, kv_heads, head_size], at each sequence's length. What does
// not fit is dropped. Of `attention`, only k, v, the cache, the dtype and the sizes are read.
struct AppendParams {
  AttentionParams attention;
  HeadRows new_k, new_v;
};

// `attention` is the forward call's, with its out and lse as inputs, and no cache. Every element of every
// gradient is written, with the same bits on every run. There may be no queries, or no keys.
struct AttentionBackwardParams {
  AttentionParams attention;
  HeadRows grad_out, grad_q, grad_k, grad_v;
  float* grad_sinks;  // [query_heads], or null.
};

Status attention_forward(const AttentionParams& params, const cpu::Context& context);
Status attention_forward(const AttentionParams& params, const gpu::Context& context);
Status attention_append(const AppendParams& params, const cpu::Context& context);
Status attention_append(const AppendParams& params, const gpu::Context& context);
Status attention_backward(const AttentionBackwardParams& params, const cpu::Context& context);
Status attention_backward(const AttentionBackwardParams& params, const gpu::Context& context);

}  // namespace lanewise
