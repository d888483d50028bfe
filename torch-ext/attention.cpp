// Attention over a batch of equal sequences, or over packed ones.
#include "attention/params.h"
#include "layout.h"

namespace lanewise::binding {
namespace {

using OutAndLse = std::tuple<Tensor, OptionalTensor>;

struct Options {
  std::optional<double> scale;
  bool causal;
  int64_t window_left, window_right;
  double softcap;
  const OptionalTensor& sinks;
  bool return_lse;
};

// Takes [batch, token, head, channel], or the same without a batch.
HeadRows head_rows(Call& call, const Argument& argument) {
  const int64_t head_size = argument.size(-1);
  if (argument.empty()) return {nullptr, 0, head_size, head_size};
  const int last = argument.dims() - 1;
  const Argument rows = aligned_lines(call, argument, last, kVectorBytes);
  return {const_cast<void*>(rows.data()), last == 3 ? stride_of(rows, 0, head_size) : 0,
          stride_of(rows, last - 2, head_size), stride_of(rows, last - 1, head_size)};
}

int window_side(const Call& call, int64_t side) {
  call.check(side >= -1, "window_size holds ", side,
             ", but each side must be -1, for no bound, or at least 0");
  return static_cast<int>(lesser(side, kMaxAttentionTokens));
}

// Fills in all that the two layouts share, given q and k of the right rank and `params.batch`.
OutAndLse attend(Call& call, AttentionParams params, const Argument& q, const Argument& k, const Argument& v,
                 const Options& options, Sizes lse_shape) {
  params.dtype = call.activation_dtype(q);
  call.check_same_dtype(k, q);
  call.check_same_dtype(v, q);
  call.check_shape(v, k.sizes, "k.shape");

  const int64_t query_heads = q.size(-2), kv_heads = k.size(-2), head_size = q.size(-1);
  call.check(head_size > 0 && head_size % 8 == 0 && head_size <= kMaxHeadSize, q,
             " must have a head size that is a multiple of 8, from 8 to ", kMaxHeadSize);
  call.check(kv_heads > 0 ? query_heads % kv_heads == 0 : query_heads == 0, q,
             " must have a whole number of heads for each head of ", k);
  call.bounded(q, row_count(q), "query rows (batch x queries x heads)", kMaxAttentionTokens);
  params.keys = call.bounded(k, k.size(-3), "keys", kMaxAttentionTokens);

  params.scale = call.finite("softmax_scale", options.scale.value_or(1.0 / std::sqrt(head_size)));
  params.softcap = call.finite("softcap", options.softcap);
  call.check(options.softcap == 0 || params.softcap >= std::numeric_limits<float>::min(), "softcap is ",
             options.softcap, ", but must be 0, for none, or a positive normal float32");
  params.window_left = window_side(call, options.window_left);
  params.window_right = window_side(call, options.window_right);
  if (options.causal) params.window_right = 0;
  params.sinks = floats(call, "s_aux", options.sinks, {query_heads}, "[query_heads]");

  const Tensor out = call.empty(q.sizes, q.dtype);
  OptionalTensor lse;
  if (options.return_lse) lse = call.empty(lse_shape, torch_dtype(DType::kF32));
  if (q.empty()) return {out, lse};

  params.queries = static_cast<int>(q.size(-3));
  params.query_heads = static_cast<int>(query_heads);
  params.kv_heads = static_cast<int>(kv_heads);
  params.head_size = static_cast<int>(head_size);
  params.q = head_rows(call, q);
  params.k = head_rows(call, k);
  params.v = head_rows(call, v);
  params.out = {output_data(out), q.dims() == 4 ? out.stride(0) : 0, query_heads * head_size, head_size};
  params.lse = lse ? output_data<float>(*lse) : nullptr;
  call.launch([&](const auto& context) { return attention_forward(params, context); });
  return {out, lse};
}

OutAndLse flash_attn(Tensor q_tensor, Tensor k_tensor, Tensor v_tensor, OptionalTensor sinks,
                     std::optional<double> scale, bool causal, int64_t window_left, int64_t window_right,
                     double softcap, bool return_lse) {
  Call call("flash_attn_func", "q", q_tensor);
  const Argument q = call.argument("q", q_tensor), k = call.argument("k", k_tensor);
  call.check(q.dims() == 4, q, " must have shape [batch, queries, query_heads, head_size]");
  call.check_shape(k, {q.size(0), kAnySize, kAnySize, q.size(3)}, "[batch, keys, kv_heads, head_size]");

  AttentionParams params{};
  params.batch = call.bounded(q, q.size(0), "sequences", kMaxAttentionTokens);
  return attend(call, params, q, k, call.argument("v", v_tensor),
                {scale, causal, window_left, window_right, softcap, sinks, return_lse},
                {q.size(0), q.size(2), q.size(1)});
}

int length_hint(const Call& call, const char* name, int64_t hint, int64_t tokens) {
  call.check(hint >= 0, name, " is ", hint, ", but must be at least 0");
  return static_cast<int>(lesser(lesser(hint, tokens), kMaxAttentionTokens));
}

OutAndLse flash_attn_varlen(Tensor q_tensor, Tensor k_tensor, Tensor v_tensor, OptionalTensor sinks,
                            std::optional<double> scale, bool causal, int64_t window_left,
                            int64_t window_right, double softcap, bool return_lse, Tensor cu_seqlens_q,
                            Tensor cu_seqlens_k, int64_t max_seqlen_q, int64_t max_seqlen_k) {
  Call call("flash_attn_varlen_func", "q", q_tensor);
  const Argument q = call.argument("q", q_tensor), k = call.argument("k", k_tensor);
  call.check(q.dims() == 3, q, " must have shape [queries, query_heads, head_size]");
  call.check_shape(k, {kAnySize, kAnySize, q.size(2)}, "[keys, kv_heads, head_size]");
  const Argument query_offsets = call.argument("cu_seqlens_q", cu_seqlens_q);
  const Argument key_offsets = call.argument("cu_seqlens_k", cu_seqlens_k);
  call.check(query_offsets.dims() == 1 && !query_offsets.empty(), query_offsets,
             " must have shape [batch + 1]");
  call.check_shape(key_offsets, query_offsets.sizes, "[batch + 1]");

  AttentionParams params{};
  params.batch = call.bounded(query_offsets, query_offsets.size(0) - 1, "sequences", kMaxAttentionTokens);
  params.query_offsets = indices(call, query_offsets);
  params.key_offsets = indices(call, key_offsets);
  params.max_queries = length_hint(call, "max_seqlen_q", max_seqlen_q, q.size(0));
  params.max_keys = length_hint(call, "max_seqlen_k", max_seqlen_k, k.size(0));
  return attend(call, params, q, k, call.argument("v", v_tensor),
                {scale, causal, window_left, window_right, softcap, sinks, return_lse},
                {q.size(1), q.size(0)});
}

const std::string kSharedArguments =
    "Tensor q, Tensor k, Tensor v, Tensor? sinks, float? scale, bool causal, int window_left, "
    "int window_right, float softcap, bool return_lse";

const Registration kOps = {
    {"flash_attn_func(" + kSharedArguments + ") -> (Tensor, Tensor?)", TORCH_BOX(&flash_attn)},
    {"flash_attn_varlen_func(" + kSharedArguments +
         ", Tensor cu_seqlens_q, Tensor cu_seqlens_k, SymInt max_seqlen_q, SymInt max_seqlen_k)"
         " -> (Tensor, Tensor?)",
     TORCH_BOX(&flash_attn_varlen)},
};

}  // namespace
}  // namespace lanewise::binding
