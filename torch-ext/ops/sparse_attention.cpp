// Attention over a list of rows for each query.
#include "attention/sparse/params.h"
#include "ops/attention.h"

namespace lanewise::binding {
namespace {

Tensor sparse_attention(Tensor q_tensor, Tensor kv_tensor, Tensor indices_tensor, OptionalTensor sinks,
                        std::optional<double> scale) {
  Call call("sparse_attention", "q", q_tensor);
  const Argument q = call.argument("q", q_tensor), kv = call.argument("kv", kv_tensor);
  const Argument lists = call.argument("indices", indices_tensor);
  SparseAttentionParams params{};
  params.dtype = call.activation_dtype(q);
  call.check_same_dtype(kv, q);
  check_batched(call, q);
  const int64_t batch = q.size(0), queries = q.size(1), heads = q.size(2), head_size = q.size(3);
  params.head_size = call.head_size(q, kMaxSparseHeadSize);
  call.bounded(q, row_count(q), "query rows (batch x queries x heads)", kMaxAttentionTokens);
  call.check_shape(kv, {batch, kAnySize, head_size}, "[batch, rows, head_size]");
  call.check_shape(lists, {batch, queries, kAnySize}, "[batch, queries, listed]");
  params.batch = call.bounded(q, batch, "sequences", kMaxAttentionTokens);
  params.queries = call.bounded(q, queries, "queries", kMaxAttentionTokens);
  params.heads = call.bounded(q, heads, "heads", kMaxAttentionTokens);
  params.rows = call.bounded(kv, kv.size(1), "rows", kMaxAttentionTokens);
  params.listed = call.bounded(lists, lists.size(2), "entries in a list", kMaxAttentionTokens);
  params.scale = call.finite("softmax_scale", scale.value_or(1.0 / std::sqrt(head_size)));
  params.sinks = floats(call, "s_aux", sinks, {heads}, "[query_heads]");
  params.indices = indices(call, lists);

  const Tensor out = call.empty(q.sizes, q.dtype);
  if (q.empty()) return out;
  if (kv.empty() || lists.empty()) return zeroed(out);
  const Argument rows = aligned_rows(call, kv, 2, kVectorBytes);
  params.kv = {const_cast<void*>(rows.data()), stride_of(rows, 0, head_size), stride_of(rows, 1, head_size),
               0};
  params.q = input_rows(call, q);
  params.out = output_rows(out, q);
  call.launch([&](const auto& context) { return lanewise::sparse_attention(params, context); });
  return out;
}

const Registration kOps = {
    {"sparse_attention(Tensor q, Tensor kv, Tensor indices, Tensor? s_aux, float? softmax_scale) -> Tensor",
     TORCH_BOX(&sparse_attention)},
};

}  // namespace
}  // namespace lanewise::binding
