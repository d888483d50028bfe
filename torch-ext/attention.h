// The arguments of attention: each is checked, and described to the kernels in AttentionParams.
#pragma once

#include <algorithm>

#include "attention/params.h"
#include "layout.h"

#pragma GCC visibility push(hidden)
namespace lanewise::binding {

// Each is [batch, token, head, channel], or the same without a batch.
struct Qkv {
  Argument q, k, v;

  Shape lse_shape() const { return q.shape_with(3, {q.size(-2), q.size(-3)}); }
};

struct SoftmaxOptions {
  const OptionalTensor& sinks;
  std::optional<double> scale;
  bool causal;
  int64_t window_left, window_right;
  double softcap;
  std::optional<DType> dtype = std::nullopt;  // Of the output, from a caller that checks q's itself.
};

inline HeadRows rows_in_place(const Argument& rows, const void* data) {
  const int64_t head_size = rows.size(-1);
  const int last = rows.dims() - 1;
  return {const_cast<void*>(data), last == 3 ? stride_of(rows, 0, head_size) : 0,
          stride_of(rows, last - 2, head_size), stride_of(rows, last - 1, head_size)};
}

inline HeadRows input_rows(Call& call, const Argument& argument) {
  const int last = argument.dims() - 1;
  if (argument.empty()) return {nullptr, 0, argument.size(last), argument.size(last)};
  if (has_aligned_lines(argument, last, kVectorBytes)) return rows_in_place(argument, argument.data());
  const Argument copy = aligned_lines(call, argument, last, kVectorBytes);
  return rows_in_place(copy, copy.data());
}

// `output` is contiguous, and has the shape of `model`.
inline HeadRows output_rows(const Tensor& output, const Argument& model) {
  const int64_t token_stride = model.size(-2) * model.size(-1);
  return {output_data(output), model.dims() == 4 ? model.size(1) * token_stride : 0, token_stride,
          model.size(-1)};
}

inline int window_side(const Call& call, int64_t side) {
  call.check(side >= -1, "window_size holds ", side,
             ", but each side must be -1, for no bound, or at least 0");
  return static_cast<int>(lesser(side, kMaxAttentionTokens));
}

// All that every form shares, but for where q, k and v lie. q and k must have the right rank.
inline AttentionParams describe_softmax(Call& call, const Qkv& qkv, const SoftmaxOptions& options) {
  const auto& [q, k, v] = qkv;
  AttentionParams params{};
  params.dtype = options.dtype ? *options.dtype : call.activation_dtype(q);
  call.check_same_dtype(k, q);
  call.check_same_dtype(v, q);
  call.check(v.sizes.equals(k.sizes), v, " must have shape ", k.name, ".shape = ", k.sizes);

  const int64_t query_heads = q.size(-2), kv_heads = k.size(-2), head_size = q.size(-1);
  call.check(head_size > 0 && head_size % 8 == 0 && head_size <= kMaxHeadSize, q,
             " must have a head size that is a multiple of 8, from 8 to ", kMaxHeadSize);
  call.check(kv_heads > 0 ? query_heads % kv_heads == 0 : query_heads == 0, q,
             " must have a whole number of heads for each head of ", k);
  call.bounded(q, row_count(q), "query rows (batch x queries x heads)", kMaxAttentionTokens);
  if (q.dims() == 4) params.batch = call.bounded(q, q.size(0), "sequences", kMaxAttentionTokens);
  params.queries = call.bounded(q, q.size(-3), "queries", kMaxAttentionTokens);
  params.keys = call.bounded(k, k.size(-3), "keys", kMaxAttentionTokens);
  params.query_heads = call.bounded(q, query_heads, "heads", kMaxAttentionTokens);
  params.kv_heads = call.bounded(k, kv_heads, "heads", kMaxAttentionTokens);
  params.head_size = static_cast<int>(head_size);

  params.scale = call.finite("softmax_scale", options.scale.value_or(1.0 / std::sqrt(head_size)));
  params.softcap = call.finite("softcap", options.softcap);
  call.check(options.softcap == 0 || params.softcap >= std::numeric_limits<float>::min(), "softcap is ",
             options.softcap, ", but must be 0, for none, or a positive normal float32");
  params.window_left = window_side(call, options.window_left);
  params.window_right = window_side(call, options.window_right);
  if (options.causal) params.window_right = 0;
  params.sinks = floats(call, "s_aux", options.sinks, {query_heads}, "[query_heads]");
  return params;
}

// Batches of equal sequences.

inline void check_batched(const Call& call, const Argument& q) {
  call.check(q.dims() == 4, q, " must have shape [batch, queries, query_heads, head_size]");
}

// Broadcast dimensions get a stride of 0. Only the keys must lie side by side.
inline AttentionMask describe_mask(Call& call, const Argument& mask, const AttentionParams& params) {
  const std::optional<DType> dtype = kernel_dtype(mask.dtype);
  call.check(dtype || mask.dtype == torch_bool(), mask, " must be bool, bfloat16, float16 or float32");
  const int64_t sizes[] = {params.batch, params.query_heads, params.queries, params.keys};
  int64_t strides[4] = {};
  bool fits = mask.dims() <= 4;
  for (int dim = 0, to = 4 - mask.dims(); fits && to < 4; ++dim, ++to) {
    fits = mask.size(dim) == 1 || mask.size(dim) == sizes[to];
    if (mask.size(dim) != 1) strides[to] = mask.strides[dim];
  }
  call.check(fits, mask, " must broadcast to [batch, query_heads, queries, keys] = ", Sizes(sizes));

  if (std::count(std::begin(sizes), std::end(sizes), 0)) return {};
  const auto lying_at = [&](const void* data, Sizes steps) -> AttentionMask {
    return {data, !dtype, dtype.value_or(DType::kF32), steps[0], steps[1], steps[2]};
  };
  const int64_t bytes = element_bytes(mask.dtype);
  if (strides[3] == 1 && is_aligned(mask.data(), bytes)) return lying_at(mask.data(), strides);
  const Argument broadcast(mask.name, call.keep(restrided(mask.tensor, sizes, strides)));
  const Argument lines = aligned_lines(call, broadcast, 3, bytes);
  return lying_at(lines.data(), lines.strides);
}

inline AttentionParams describe_dense(Call& call, const Qkv& qkv, const SoftmaxOptions& options,
                                      const OptionalTensor& mask, const OptionalTensor& doc_ids) {
  const Argument& q = qkv.q;
  check_batched(call, q);
  call.check_shape(qkv.k, {q.size(0), kAnySize, kAnySize, q.size(3)}, "[batch, keys, kv_heads, head_size]");
  AttentionParams params = describe_softmax(call, qkv, options);
  if (doc_ids) {
    const Argument ids = call.argument("doc_ids", *doc_ids);
    call.check(params.queries == params.keys, "doc_ids needs as many keys as queries, but came with ", q,
               " and ", qkv.k);
    call.check_shape(ids, {params.batch, params.queries}, "[batch, tokens]");
    params.doc_ids = indices(call, ids);
  }
  if (mask) params.mask = describe_mask(call, call.argument("attn_mask", *mask), params);
  return params;
}

// Packed sequences.

struct Packing {
  const Tensor &query_offsets, &key_offsets;
  int64_t max_queries, max_keys;
};

inline int length_hint(const Call& call, const char* name, int64_t hint, int tokens) {
  call.check(hint >= 0, name, " is ", hint, ", but must be at least 0");
  return static_cast<int>(lesser<int64_t>(hint, tokens));
}

inline AttentionParams describe_packed(Call& call, const Qkv& qkv, const SoftmaxOptions& options,
                                       const Packing& packing) {
  call.check(qkv.q.dims() == 3, qkv.q, " must have shape [queries, query_heads, head_size]");
  call.check_shape(qkv.k, {kAnySize, kAnySize, qkv.q.size(2)}, "[keys, kv_heads, head_size]");
  const Argument query_offsets = call.argument("cu_seqlens_q", packing.query_offsets);
  const Argument key_offsets = call.argument("cu_seqlens_k", packing.key_offsets);
  call.check(query_offsets.dims() == 1 && !query_offsets.empty(), query_offsets,
             " must have shape [batch + 1]");
  call.check_shape(key_offsets, query_offsets.sizes, "[batch + 1]");

  AttentionParams params = describe_softmax(call, qkv, options);
  params.batch = call.bounded(query_offsets, query_offsets.size(0) - 1, "sequences", kMaxAttentionTokens);
  params.query_offsets = indices(call, query_offsets);
  params.key_offsets = indices(call, key_offsets);
  params.max_queries = length_hint(call, "max_seqlen_q", packing.max_queries, params.queries);
  params.max_keys = length_hint(call, "max_seqlen_k", packing.max_keys, params.keys);
  return params;
}

// Caches.

struct CacheOptions {
  const OptionalTensor& lengths;
  std::optional<int64_t> length;  // Of every sequence. With neither, the cache is full.
  const OptionalTensor& page_table;
  int64_t splits;
};

inline void describe_pages(Call& call, const Argument& table, const Argument& k, AttentionParams& params) {
  call.check_shape(table, {params.batch, kAnySize}, "[batch, pages_per_sequence]");
  call.check(k.size(1) > 0, k, " must have a page size of at least 1");
  params.cache.pages = call.bounded(k, k.size(0), "pages", kMaxAttentionTokens);
  params.cache.page_size = params.keys;
  const int width = call.bounded(table, table.size(1), "pages for each sequence", kMaxAttentionTokens);
  params.keys = call.bounded(table, width * k.size(1), "keys", kMaxAttentionTokens);
  params.cache.page_table = indices(call, table);
}

inline Indices lengths_from_tensor(Call& call, const Argument& lengths, int64_t batch) {
  if (lengths.dims() == 0) {
    return indices(call, Argument(lengths.name, call.keep(restrided(lengths.tensor, {batch}, {0}))));
  }
  call.check_shape(lengths, {batch}, "[batch]");
  return indices(call, lengths);
}

// One length, known on the host: it can be checked, and lets the kernels plan for the keys in use.
inline void describe_length(Call& call, int64_t length, AttentionParams& params) {
  KvCache& cache = params.cache;
  call.check(length < 0 || length <= params.keys - cache.appended, "cache_seqlens is ", length, " and ",
             cache.appended, " keys are appended, but the cache holds ", params.keys, " for each sequence");
  if (cache.page_size == 0) {
    params.keys = length < 0 ? 0 : static_cast<int>(length) + cache.appended;
    if (cache.appended == 0) return;
  }
  const Tensor lengths = call.keep(call.empty({params.batch}, torch_int32()));
  TORCH_ERROR_CODE_CHECK(aoti_torch_aten_fill__Scalar(lengths.get(), length < 0 ? -1.0 : length));
  cache.lengths = {lengths.const_data_ptr(), false};
}

// `appended` is the new keys, if there are any.
inline AttentionParams describe_cached(Call& call, const Qkv& qkv, const SoftmaxOptions& options,
                                       const CacheOptions& cache, const Argument* appended) {
  const auto& [q, k, v] = qkv;
  check_batched(call, q);
  call.activation_dtype(k);
  call.check_shape(k, {cache.page_table ? kAnySize : q.size(0), kAnySize, kAnySize, q.size(3)},
                   cache.page_table ? "[pages, page_size, kv_heads, head_size]"
                                    : "[batch, capacity, kv_heads, head_size]");
  AttentionParams params = describe_softmax(call, qkv, options);
  call.check(cache.splits >= 0, "num_splits is ", cache.splits, ", but must be 0, to choose, or more");
  params.splits = static_cast<int>(lesser(cache.splits, kMaxAttentionTokens));
  if (appended) {
    call.check_same_dtype(*appended, k);
    call.check_shape(*appended, {q.size(0), kAnySize, k.size(2), k.size(3)},
                     "[batch, new_keys, kv_heads, head_size]");
    call.check(cache.lengths || cache.length, "cache_seqlens is None, but must say where k and v go");
    params.cache.appended = call.bounded(*appended, appended->size(1), "keys", kMaxAttentionTokens);
  }
  if (cache.page_table) describe_pages(call, call.argument("block_table", *cache.page_table), k, params);
  if (cache.lengths) {
    params.cache.lengths =
        lengths_from_tensor(call, call.argument("cache_seqlens", *cache.lengths), q.size(0));
  } else {
    describe_length(call, cache.length.value_or(params.keys), params);
  }
  return params;
}

// A cache that the kernels may write: itself, or a copy that `write_back` returns to it.
class WritableCache {
 public:
  WritableCache(Call& call, const Argument& cache) : cache_(cache) {
    for (int dim = 0; dim < cache.dims(); ++dim) {
      call.check(cache.strides[dim] != 0 || cache.sizes[dim] == 1, cache, " has strides ", cache.strides,
                 ", but must not be broadcast when it is appended to");
    }
    if (!has_aligned_lines(cache, 3, kVectorBytes)) copy_ = aligned_lines(call, cache, 3, kVectorBytes);
  }

  HeadRows rows() const {
    const Argument& rows = copy_ ? *copy_ : cache_;
    return rows_in_place(rows, output_data(rows.tensor));
  }

  void write_back() const {
    if (copy_) copy_into(cache_.tensor, copy_->tensor);
  }

 private:
  const Argument& cache_;
  std::optional<Argument> copy_;
};

}  // namespace lanewise::binding
#pragma GCC visibility pop
