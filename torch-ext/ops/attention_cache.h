// The arguments of attention over a cache: its lengths and pages, and the cache as a place to append to.
#pragma once

#include "ops/attention_descales.h"

#pragma GCC visibility push(hidden)
namespace lanewise::binding {

struct CacheOptions {
  const OptionalTensor& lengths;
  std::optional<int64_t> length;  // Of every sequence. With neither, the cache is full.
  const OptionalTensor &page_table, &batch_indices, &starts;
  int64_t splits;
  Descales descales;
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

// Each sequence names its row of the cache, which is then its only page.
inline void describe_batch_indices(Call& call, const Argument& rows, const Argument& k,
                                   AttentionParams& params) {
  call.check_shape(rows, {params.batch}, "[batch]");
  const Indices table = indices(call, rows);
  if (params.keys == 0) return;
  params.cache.pages = call.bounded(k, k.size(0), "sequences", kMaxAttentionTokens);
  params.cache.page_size = params.keys;
  params.cache.page_table = table;
}

inline AttentionParams describe_packed_pages(Call& call, const Qkv& qkv, const SoftmaxOptions& options,
                                             const Packing& packing, const Tensor& page_table) {
  AttentionParams params = describe_packed(call, qkv, options, packing);
  const Argument table = call.argument("block_table", page_table);
  describe_pages(call, table, qkv.k, params);
  params.max_keys = length_hint(call, "max_seqlen_k", packing.max_keys, params.keys);
  params.keys = call.bounded(table, int64_t{params.batch} * params.keys, "keys", kMaxAttentionTokens);
  return params;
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
  const KvFormat format = format_of_cache(call, k);
  call.check(!cache.page_table || !cache.batch_indices,
             "cache_batch_idx came with block_table, but must be None; index the table's rows instead");
  call.check_shape(
      k, {cache.page_table || cache.batch_indices ? kAnySize : q.size(0), kAnySize, kAnySize, q.size(3)},
      cache.page_table ? "[pages, page_size, kv_heads, head_size]"
                       : "[batch, capacity, kv_heads, head_size]");
  AttentionParams params = describe_softmax(call, qkv, options, format);
  describe_descales(call, q, cache.descales, params);
  describe_alibi(call, options.alibi_slopes, params);
  call.check(cache.splits >= 0, "num_splits is ", cache.splits, ", but must be 0, to choose, or more");
  params.splits = static_cast<int>(lesser(cache.splits, kMaxAttentionTokens));
  if (appended) {
    call.check_same_dtype(*appended, format == KvFormat::kAsQueries ? k : q);
    call.check_shape(*appended, {q.size(0), kAnySize, k.size(2), k.size(3)},
                     "[batch, new_keys, kv_heads, head_size]");
    call.check(cache.lengths || cache.length, "cache_seqlens is None, but must say where k and v go");
    params.cache.appended = call.bounded(*appended, appended->size(1), "keys", kMaxAttentionTokens);
  }
  if (cache.page_table) describe_pages(call, call.argument("block_table", *cache.page_table), k, params);
  if (cache.batch_indices)
    describe_batch_indices(call, call.argument("cache_batch_idx", *cache.batch_indices), k, params);
  if (cache.starts) {
    const Argument starts = call.argument("cache_leftpad", *cache.starts);
    call.check_shape(starts, {q.size(0)}, "[batch]");
    params.cache.starts = indices(call, starts);
  }
  if (cache.lengths) {
    params.cache.lengths =
        lengths_from_tensor(call, call.argument("cache_seqlens", *cache.lengths), q.size(0));
  } else {
    describe_length(call, cache.length.value_or(params.keys), params);
  }
  return params;
}

// A cache that the kernels may write: the tensor itself, or an aligned copy that `write_back` copies back.
class WritableCache {
 public:
  WritableCache(Call& call, const Argument& cache) : cache_(cache) {
    for (int dim = 0; dim < cache.dims(); ++dim) {
      call.check(cache.strides[dim] != 0 || cache.sizes[dim] == 1, cache, " has strides ", cache.strides,
                 ", but must not be broadcast when it is appended to");
    }
    if (!is_readable_in_place(cache)) copy_ = readable_copy(call, cache);
  }

  HeadRows rows() const {
    const Argument& rows = copy_ ? *copy_ : cache_;
    return rows_in_place(rows, output_data(rows.tensor));
  }

  void write_back() const {
    if (copy_) copy_into(cache_.tensor, real_channels(copy_->tensor, cache_));
  }

 private:
  const Argument& cache_;
  std::optional<Argument> copy_;
};

}  // namespace lanewise::binding
#pragma GCC visibility pop
