// The arguments of attention: each is checked, and described to the kernels in AttentionParams.
#pragma once

#include <algorithm>

#include "attention/params.h"
#include "binding/layout.h"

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
  std::optional<DType> dtype = std::nullopt;  // The output's dtype, from a caller that has checked q's.
  OptionalTensor alibi_slopes = std::nullopt;
};

// The kernels take heads that 8 divides. Others are padded with zeros, which change no score.
inline int64_t padded_head_size(const Argument& rows) { return round_up(rows.size(-1), 8); }
inline bool needs_padding(const Argument& rows) { return rows.size(-1) % 8 != 0; }

inline HeadRows rows_in_place(const Argument& rows, const void* data) {
  const int64_t head_size = rows.size(-1);
  const int last = rows.dims() - 1;
  return {const_cast<void*>(data), last == 3 ? stride_of(rows, 0, head_size) : 0,
          stride_of(rows, last - 2, head_size), stride_of(rows, last - 1, head_size)};
}

inline Tensor empty_padded(const Call& call, const Argument& model) {
  if (!needs_padding(model)) return call.empty(model.sizes, model.dtype);
  return call.empty(model.shape_with(1, {padded_head_size(model)}), model.dtype);
}

// A view of `padded` with the shape of `model`.
inline Tensor real_channels(const Tensor& padded, const Argument& model) {
  return restrided(padded, model.sizes, padded.strides());
}

// `padded` is from empty_padded.
inline Tensor unpadded(const Call& call, const Tensor& padded, const Argument& model) {
  if (!needs_padding(model)) return padded;
  const Tensor result = call.empty(model.sizes, model.dtype);
  copy_into(result, real_channels(padded, model));
  return result;
}

inline TorchDType torch_e4m3() { return TorchDType{aoti_torch_dtype_float8_e4m3fn()}; }

inline int64_t row_alignment(const Argument& rows) {
  return rows.dtype == torch_e4m3() ? kVectorBytes / 2 : kVectorBytes;
}

inline bool is_readable_in_place(const Argument& rows) {
  return !needs_padding(rows) && has_aligned_rows(rows, rows.dims() - 1, row_alignment(rows));
}

// A copy whose rows are aligned and padded.
inline Argument readable_copy(Call& call, const Argument& rows) {
  if (!needs_padding(rows)) return aligned_rows(call, rows, rows.dims() - 1, row_alignment(rows));
  const Tensor padded = call.keep(zeroed(empty_padded(call, rows)));
  copy_into(real_channels(padded, rows), rows.tensor);
  return Argument(rows.name, padded);
}

inline HeadRows input_rows(Call& call, const Argument& argument) {
  if (argument.empty()) return {nullptr, 0, padded_head_size(argument), padded_head_size(argument)};
  if (is_readable_in_place(argument)) return rows_in_place(argument, argument.data());
  const Argument copy = readable_copy(call, argument);
  return rows_in_place(copy, copy.data());
}

// `output` is contiguous, and has the shape of `model`, padded.
inline HeadRows output_rows(const Tensor& output, const Argument& model) {
  const int64_t head_stride = padded_head_size(model), token_stride = model.size(-2) * head_stride;
  return {output_data(output), model.dims() == 4 ? model.size(1) * token_stride : 0, token_stride,
          head_stride};
}

inline int window_side(const Call& call, int64_t side) {
  call.check(side >= -1, "window_size holds ", side,
             ", but each side must be -1, for no bound, or at least 0");
  return static_cast<int>(lesser(side, kMaxAttentionTokens));
}

// Everything that all forms of attention share, except the pointers to q, k and v. The caller has checked the
// ranks of q and k.
inline AttentionParams describe_softmax(Call& call, const Qkv& qkv, const SoftmaxOptions& options,
                                        KvFormat kv_format = KvFormat::kAsQueries) {
  const auto& [q, k, v] = qkv;
  AttentionParams params{};
  params.dtype = options.dtype ? *options.dtype : call.float_dtype(q);
  params.kv_format = kv_format;
  const Argument& like_keys = kv_format == KvFormat::kAsQueries ? q : k;
  call.check_same_dtype(k, like_keys);
  call.check_same_dtype(v, like_keys);
  call.check(v.sizes.equals(k.sizes), v, " must have shape ", k.name, ".shape = ", k.sizes);

  const int64_t query_heads = q.size(-2), kv_heads = k.size(-2), head_size = q.size(-1);
  call.check(head_size > 0 && head_size <= kMaxForwardHeadSize, q, " must have a head size from 1 to ",
             kMaxForwardHeadSize);
  params.head_size = static_cast<int>(padded_head_size(q));
  call.check(kv_heads > 0 ? query_heads % kv_heads == 0 : query_heads == 0, q,
             " must have a whole number of heads for each head of ", k);
  call.bounded(q, row_count(q), "query rows (batch x queries x heads)", kMaxAttentionTokens);
  if (q.dims() == 4) params.batch = call.bounded(q, q.size(0), "sequences", kMaxAttentionTokens);
  params.queries = call.bounded(q, q.size(-3), "queries", kMaxAttentionTokens);
  params.keys = call.bounded(k, k.size(-3), "keys", kMaxAttentionTokens);
  params.query_heads = call.bounded(q, query_heads, "heads", kMaxAttentionTokens);
  params.kv_heads = call.bounded(k, kv_heads, "heads", kMaxAttentionTokens);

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

// Call it once params.batch is known.
inline void describe_alibi(Call& call, const OptionalTensor& tensor, AttentionParams& params) {
  if (!tensor) return;
  const Argument slopes = call.argument("alibi_slopes", *tensor);
  const int64_t sizes[] = {params.batch, params.query_heads};
  const bool is_shared = slopes.sizes.equals({params.query_heads});
  call.check(is_shared || slopes.sizes.equals(sizes), slopes,
             " must have shape [query_heads] or [batch, query_heads] = ", Sizes(sizes));
  params.alibi = {f32_values(call, slopes), is_shared ? 0 : params.query_heads};
}

inline AttentionParams with_dropout(Call& call, AttentionParams params, double rate,
                                    const OptionalTensor& tensor) {
  call.check(rate >= 0 && rate <= 1, "dropout_p is ", rate, ", but must be from 0 to 1");
  if (rate == 0) return params;
  call.check(tensor.has_value(), "dropout_seed is None, but dropout_p is ", rate);
  const Argument seed = call.argument("dropout_seed", *tensor);
  call.check_dtype(seed, torch_int32());
  call.check_shape(seed, {2}, "[words]");
  params.dropout = {contiguous<uint32_t>(call, seed, sizeof(uint32_t)),
                    static_cast<uint32_t>(rate * UINT32_MAX)};
  params.value_scale = rate == 1 ? 0.0f : static_cast<float>(1 / (1 - rate));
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
  const Argument aligned = aligned_rows(call, broadcast, 3, bytes);
  return lying_at(aligned.data(), aligned.strides);
}

inline AttentionParams describe_dense(Call& call, const Qkv& qkv, const SoftmaxOptions& options,
                                      const OptionalTensor& mask, const OptionalTensor& doc_ids) {
  const Argument& q = qkv.q;
  check_batched(call, q);
  call.check_shape(qkv.k, {q.size(0), kAnySize, kAnySize, q.size(3)}, "[batch, keys, kv_heads, head_size]");
  AttentionParams params = describe_softmax(call, qkv, options);
  describe_alibi(call, options.alibi_slopes, params);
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
  bool is_paged = false;
};

inline int length_hint(const Call& call, const char* name, int64_t hint, int tokens) {
  call.check(hint >= 0, name, " is ", hint, ", but must be at least 0");
  return static_cast<int>(lesser<int64_t>(hint, tokens));
}

inline AttentionParams describe_packed(Call& call, const Qkv& qkv, const SoftmaxOptions& options,
                                       const Packing& packing) {
  call.check(qkv.q.dims() == 3, qkv.q, " must have shape [queries, query_heads, head_size]");
  if (packing.is_paged) {
    call.check_shape(qkv.k, {kAnySize, kAnySize, kAnySize, qkv.q.size(2)},
                     "[pages, page_size, kv_heads, head_size]");
  } else {
    call.check_shape(qkv.k, {kAnySize, kAnySize, qkv.q.size(2)}, "[keys, kv_heads, head_size]");
  }
  const Argument query_offsets = call.argument("cu_seqlens_q", packing.query_offsets);
  const Argument key_offsets = call.argument("cu_seqlens_k", packing.key_offsets);
  call.check(query_offsets.dims() == 1 && !query_offsets.empty(), query_offsets,
             " must have shape [batch + 1]");
  call.check_shape(key_offsets, query_offsets.sizes, "[batch + 1]");

  AttentionParams params = describe_softmax(call, qkv, options);
  params.batch = call.bounded(query_offsets, query_offsets.size(0) - 1, "sequences", kMaxAttentionTokens);
  describe_alibi(call, options.alibi_slopes, params);
  params.query_offsets = indices(call, query_offsets);
  params.key_offsets = indices(call, key_offsets);
  params.max_queries = length_hint(call, "max_seqlen_q", packing.max_queries, params.queries);
  params.max_keys = length_hint(call, "max_seqlen_k", packing.max_keys, params.keys);
  return params;
}

}  // namespace lanewise::binding
#pragma GCC visibility pop
