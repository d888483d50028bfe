// Attention over a batch of equal sequences, over packed ones or over a cache, and its backward pass.
#include "ops/attention.h"

#include "ops/attention_cache.h"
#include "ops/attention_rotary.h"

namespace lanewise::binding {
namespace {

using OutAndLse = std::tuple<Tensor, OptionalTensor>;
using Results =
    std::tuple<Tensor, OptionalTensor, OptionalTensor>;  // The same, and the SplitLse of each row.
using Gradients = std::tuple<Tensor, Tensor, Tensor, OptionalTensor>;  // Of q, k, v and the sinks.

Qkv qkv_of(const Call& call, const Tensor& q, const Tensor& k, const Tensor& v) {
  return {call.argument("q", q), call.argument("k", k), call.argument("v", v)};
}

Qkv cached_qkv_of(const Call& call, const Tensor& q, const Tensor& k_cache, const Tensor& v_cache) {
  return {call.argument("q", q), call.argument("k_cache", k_cache), call.argument("v_cache", v_cache)};
}

// After an append, params already points at k and v, which may be copies, and at q if it was rotated.
void locate(Call& call, const Qkv& qkv, AttentionParams& params) {
  if (!params.q.data) params.q = input_rows(call, qkv.q);
  if (params.k.data) return;
  params.k = input_rows(call, qkv.k);
  params.v = input_rows(call, qkv.v);
}

OutAndLse forward(Call& call, const Qkv& qkv, AttentionParams params, bool return_lse) {
  const Tensor out = empty_padded(call, qkv.q);
  OptionalTensor lse;
  if (return_lse) lse = call.empty(qkv.lse_shape(), torch_dtype(DType::kF32));
  if (!qkv.q.empty()) {
    locate(call, qkv, params);
    params.out = output_rows(out, qkv.q);
    params.lse = lse ? output_data<float>(*lse) : nullptr;
    call.launch([&](const auto& context) { return attention_forward(params, context); });
  }
  return {unpadded(call, out, qkv.q), std::move(lse)};
}

Shape split_lse_shape(const Qkv& qkv) {
  Shape shape = qkv.lse_shape();
  shape.push_back(2);
  return shape;
}

// The CPU needs no SplitLse: its backward pass sums a row again when the lse is large.
Results differentiable_forward(Call& call, const Qkv& qkv, AttentionParams params, bool return_lse) {
  OptionalTensor split_lse;
  if (return_lse && call.on_gpu()) {
    split_lse = call.empty(split_lse_shape(qkv), torch_dtype(DType::kF32));
    params.split_lse = output_data<SplitLse>(*split_lse);
  }
  return std::tuple_cat(forward(call, qkv, params, return_lse), std::tuple(std::move(split_lse)));
}

struct Saved {
  const Tensor &grad_out, &out, &lse;
  const OptionalTensor& split_lse;
  bool wants_sinks;
};

Gradients backward(Call& call, const Qkv& qkv, const AttentionParams& attention, const Saved& saved) {
  const auto& [q, k, v] = qkv;
  call.check(attention.head_size <= kMaxHeadSize, q, " has a head size of ", q.size(-1),
             ", but the backward pass takes up to ", kMaxHeadSize, "; train such a layer with torch's SDPA");
  const Argument grad_out = call.argument("grad_out", saved.grad_out), out = call.argument("out", saved.out);
  for (const Argument* like_q : {&grad_out, &out}) {
    call.check_same_dtype(*like_q, q);
    call.check_shape(*like_q, q.sizes, "q.shape");
  }
  const Argument lse = call.argument("lse", saved.lse);
  call.check_dtype(lse, torch_dtype(DType::kF32));
  call.check_shape(lse, qkv.lse_shape(), "[..., query_heads, queries]");

  const Tensor grad_q = empty_padded(call, q), grad_k = empty_padded(call, k), grad_v = empty_padded(call, k);
  OptionalTensor grad_sinks;
  if (saved.wants_sinks) grad_sinks = call.empty({q.size(-2)}, lse.dtype);
  const auto gradients = [&]() -> Gradients {
    return {unpadded(call, grad_q, q), unpadded(call, grad_k, k), unpadded(call, grad_v, k), grad_sinks};
  };
  if (q.empty() || k.empty() || attention.batch == 0) {
    if (grad_sinks) zeroed(*grad_sinks);
    for (const Tensor& gradient : {grad_q, grad_k, grad_v}) zeroed(gradient);
    return gradients();
  }

  AttentionBackwardParams params{attention,
                                 input_rows(call, grad_out),
                                 output_rows(grad_q, q),
                                 output_rows(grad_k, k),
                                 output_rows(grad_v, v),
                                 grad_sinks ? output_data<float>(*grad_sinks) : nullptr};
  locate(call, qkv, params.attention);
  params.attention.out = input_rows(call, out);
  params.attention.lse = const_cast<float*>(contiguous<float>(call, lse, sizeof(float)));
  if (call.on_gpu()) {
    call.check(saved.split_lse.has_value(), "split_lse is None, but a GPU needs it");
    const Argument split = call.argument("split_lse", *saved.split_lse);
    call.check_dtype(split, torch_dtype(DType::kF32));
    call.check_shape(split, split_lse_shape(qkv), "[..., query_heads, queries, 2]");
    params.attention.split_lse = const_cast<SplitLse*>(contiguous<SplitLse>(call, split, sizeof(SplitLse)));
  }
  call.launch([&](const auto& context) { return attention_backward(params, context); });
  return gradients();
}

// Every op starts with the same arguments. A boxed kernel must list them one by one.
#define LANEWISE_SHARED_PARAMETERS                                                 \
  Tensor q, Tensor k, Tensor v, OptionalTensor sinks, OptionalTensor alibi_slopes, \
      std::optional<double> scale, bool causal, int64_t window_left, int64_t window_right, double softcap
#define LANEWISE_SOFTMAX_OPTIONS \
  SoftmaxOptions { sinks, scale, causal, window_left, window_right, softcap, std::nullopt, alibi_slopes }

Results dense(LANEWISE_SHARED_PARAMETERS, double dropout_p, OptionalTensor mask, OptionalTensor doc_ids,
              OptionalTensor seed, bool return_lse) {
  Call call("flash_attn_func", "q", q);
  const Qkv qkv = qkv_of(call, q, k, v);
  const AttentionParams params = describe_dense(call, qkv, LANEWISE_SOFTMAX_OPTIONS, mask, doc_ids);
  return differentiable_forward(call, qkv, with_dropout(call, params, dropout_p, seed), return_lse);
}

Gradients dense_backward(LANEWISE_SHARED_PARAMETERS, double dropout_p, OptionalTensor mask,
                         OptionalTensor doc_ids, OptionalTensor seed, Tensor grad_out, Tensor out, Tensor lse,
                         OptionalTensor split_lse, bool wants_sinks) {
  Call call("flash_attn_func", "q", q);
  const Qkv qkv = qkv_of(call, q, k, v);
  const AttentionParams params = describe_dense(call, qkv, LANEWISE_SOFTMAX_OPTIONS, mask, doc_ids);
  return backward(call, qkv, with_dropout(call, params, dropout_p, seed),
                  {grad_out, out, lse, split_lse, wants_sinks && sinks});
}

Results packed(LANEWISE_SHARED_PARAMETERS, double dropout_p, int64_t max_queries, int64_t max_keys,
               Tensor query_offsets, Tensor key_offsets, OptionalTensor seed, bool return_lse) {
  Call call("flash_attn_varlen_func", "q", q);
  const Qkv qkv = qkv_of(call, q, k, v);
  const Packing packing{query_offsets, key_offsets, max_queries, max_keys};
  const AttentionParams params = describe_packed(call, qkv, LANEWISE_SOFTMAX_OPTIONS, packing);
  return differentiable_forward(call, qkv, with_dropout(call, params, dropout_p, seed), return_lse);
}

Gradients packed_backward(LANEWISE_SHARED_PARAMETERS, double dropout_p, int64_t max_queries, int64_t max_keys,
                          Tensor query_offsets, Tensor key_offsets, OptionalTensor seed, Tensor grad_out,
                          Tensor out, Tensor lse, OptionalTensor split_lse, bool wants_sinks) {
  Call call("flash_attn_varlen_func", "q", q);
  const Qkv qkv = qkv_of(call, q, k, v);
  const Packing packing{query_offsets, key_offsets, max_queries, max_keys};
  const AttentionParams params = describe_packed(call, qkv, LANEWISE_SOFTMAX_OPTIONS, packing);
  return backward(call, qkv, with_dropout(call, params, dropout_p, seed),
                  {grad_out, out, lse, split_lse, wants_sinks && sinks});
}

OutAndLse packed_pages(LANEWISE_SHARED_PARAMETERS, int64_t max_queries, int64_t max_keys,
                       Tensor query_offsets, Tensor key_offsets, Tensor page_table, bool return_lse) {
  Call call("flash_attn_varlen_func", "q", q);
  const Qkv qkv = qkv_of(call, q, k, v);
  const Packing packing{query_offsets, key_offsets, max_queries, max_keys, /*is_paged=*/true};
  return forward(call, qkv, describe_packed_pages(call, qkv, LANEWISE_SOFTMAX_OPTIONS, packing, page_table),
                 return_lse);
}

OutAndLse cached(LANEWISE_SHARED_PARAMETERS, OptionalTensor lengths, std::optional<int64_t> length,
                 OptionalTensor page_table, OptionalTensor batch_indices, OptionalTensor starts,
                 int64_t splits, OptionalTensor k_descale, OptionalTensor v_descale, bool return_lse) {
  Call call("flash_attn_with_kvcache", "q", q);
  const Qkv qkv = cached_qkv_of(call, q, k, v);
  const CacheOptions cache{
      lengths, length, page_table, batch_indices, starts, splits, {k_descale, v_descale}};
  return forward(call, qkv, describe_cached(call, qkv, LANEWISE_SOFTMAX_OPTIONS, cache, nullptr), return_lse);
}

// It always gives lse, because torch.compile cannot trace an op that mutates and has an optional result.
std::tuple<Tensor, Tensor> appending(LANEWISE_SHARED_PARAMETERS, OptionalTensor lengths,
                                     std::optional<int64_t> length, OptionalTensor page_table,
                                     OptionalTensor batch_indices, OptionalTensor starts, int64_t splits,
                                     OptionalTensor k_descale, OptionalTensor v_descale, Tensor new_k_tensor,
                                     Tensor new_v_tensor, OptionalTensor cos, OptionalTensor sin,
                                     bool interleaved) {
  Call call("flash_attn_with_kvcache", "q", q);
  const Qkv qkv = cached_qkv_of(call, q, k, v);
  const Argument new_k = call.argument("k", new_k_tensor), new_v = call.argument("v", new_v_tensor);
  const CacheOptions cache{
      lengths, length, page_table, batch_indices, starts, splits, {k_descale, v_descale}};
  AttentionParams params = describe_cached(call, qkv, LANEWISE_SOFTMAX_OPTIONS, cache, &new_k);
  call.check_same_dtype(new_v, params.kv_format == KvFormat::kAsQueries ? qkv.v : qkv.q);
  call.check_shape(new_v, new_k.sizes, "k.shape");

  std::optional<WritableCache> k_cache, v_cache;
  if (!new_k.empty() && !qkv.k.empty() && params.keys > 0) {
    params.k = k_cache.emplace(call, qkv.k).rows();
    params.v = v_cache.emplace(call, qkv.v).rows();
  }
  HeadRows keys{};
  if (cos || sin) std::tie(params.q, keys) = rotate(call, qkv.q, new_k, params, {cos, sin, interleaved});
  if (k_cache) {
    const AppendParams append{params, keys.data ? keys : input_rows(call, new_k), input_rows(call, new_v)};
    call.launch([&](const auto& context) { return attention_append(append, context); });
    k_cache->write_back();
    v_cache->write_back();
  }
  auto [out, lse] = forward(call, qkv, params, true);
  return {std::move(out), std::move(*lse)};
}

std::string schema(const std::string& name, const std::string& keys_and_values, const std::string& rest) {
  return name + "(Tensor q, " + keys_and_values +
         ", Tensor? sinks, Tensor? alibi_slopes, float? scale, bool causal, int window_left, int "
         "window_right, float softcap, " +
         rest;
}

const std::string kKeys = "Tensor k, Tensor v";
const std::string kDense = "Tensor? attn_mask, Tensor? doc_ids, ";
const std::string kPacked =
    "SymInt max_seqlen_q, SymInt max_seqlen_k, Tensor cu_seqlens_q, Tensor cu_seqlens_k, ";
const std::string kCached =
    "Tensor? cache_seqlens, SymInt? length, Tensor? block_table, Tensor? cache_batch_idx, "
    "Tensor? cache_leftpad, SymInt num_splits, Tensor? k_descale, Tensor? v_descale, ";
const std::string kDropout = "float dropout_p, ";
const std::string kForward = "Tensor? dropout_seed, bool return_lse) -> (Tensor, Tensor?, Tensor?)";
const std::string kBackward =
    "Tensor? dropout_seed, Tensor grad_out, Tensor out, Tensor lse, Tensor? split_lse, bool wants_sinks) -> "
    "(Tensor, Tensor, Tensor, Tensor?)";

const Registration kOps = {
    {schema("flash_attn_func", kKeys, kDropout + kDense + kForward), TORCH_BOX(&dense)},
    {schema("flash_attn_backward", kKeys, kDropout + kDense + kBackward), TORCH_BOX(&dense_backward)},
    {schema("flash_attn_varlen_func", kKeys, kDropout + kPacked + kForward), TORCH_BOX(&packed)},
    {schema("flash_attn_varlen_backward", kKeys, kDropout + kPacked + kBackward),
     TORCH_BOX(&packed_backward)},
    {schema("flash_attn_varlen_paged", kKeys,
            kPacked + "Tensor block_table, bool return_lse) -> (Tensor, Tensor?)"),
     TORCH_BOX(&packed_pages)},
    {schema("flash_attn_with_kvcache", "Tensor k_cache, Tensor v_cache",
            kCached + "bool return_lse) -> (Tensor, Tensor?)"),
     TORCH_BOX(&cached)},
    {schema("flash_attn_append", "Tensor(a!) k_cache, Tensor(b!) v_cache",
            kCached + "Tensor k, Tensor v, Tensor? rotary_cos, Tensor? rotary_sin, bool rotary_interleaved) "
                      "-> (Tensor, Tensor)"),
     TORCH_BOX(&appending)},
};

}  // namespace
}  // namespace lanewise::binding
