// Top-k, and the scores that DeepSeek V4's indexer selects by.
#include "binding/layout.h"
#include "select/params.h"

namespace lanewise::binding {
namespace {

std::tuple<Tensor, Tensor> topk(Tensor x_tensor, int64_t k) {
  Call call("topk", "x", x_tensor);
  const Argument x = call.argument("x", x_tensor);
  TopKParams params{};
  params.x.dtype = call.float_dtype(x);
  call.check(x.dims() > 0, x, " must have shape [..., N]");
  params.rows = call.bounded(x, row_count(x), "rows", kMaxSelectCount);
  params.columns = call.bounded(x, x.size(-1), "columns", kMaxSelectCount);
  call.check(k >= 0 && k <= params.columns, "k is ", k, ", but must be from 0 to the ", params.columns,
             " columns of ", x);
  call.check(k <= kMaxTopK, "k is ", k, ", but the limit is ", kMaxTopK);
  params.k = static_cast<int>(k);

  const Shape shape = x.shape_with(1, {k});
  const Tensor values = call.empty(shape, x.dtype), indices = call.empty(shape, torch_int32());
  if (values.numel() == 0) return {values, indices};
  const int alignment = size_of(params.x.dtype);
  const std::optional<int64_t> stride = row_stride(x);
  const bool in_place = stride && has_aligned_rows(x, x.dims() - 1, alignment);
  params.x.data = in_place ? x.data() : contiguous(call, x, alignment);
  params.stride = in_place ? *stride : params.columns;
  params.values = output_data(values);
  params.indices = output_data<int32_t>(indices);
  call.launch([&](const auto& context) { return lanewise::topk(params, context); });
  return {values, indices};
}

Tensor indexer_scores(Tensor q_tensor, Tensor k_tensor, Tensor weights_tensor, OptionalTensor visible_tensor,
                      double scale) {
  Call call("indexer_scores", "q", q_tensor);
  const Argument q = call.argument("q", q_tensor), k = call.argument("k", k_tensor);
  const Argument weights = call.argument("weights", weights_tensor);
  IndexerParams params{};
  params.dtype = call.activation_dtype(q);
  call.check_same_dtype(k, q);
  call.float_dtype(weights);
  call.check(q.dims() == 4, q, " must have shape [batch, queries, heads, head_size]");
  const int64_t batch = q.size(0), queries = q.size(1), heads = q.size(2), head_size = q.size(3);
  params.head_size = call.head_size(q, kMaxIndexerHeadSize);
  call.bounded(q, row_count(q), "query rows (batch x queries x heads)", kMaxSelectCount);
  call.check_shape(k, {batch, kAnySize, head_size}, "[batch, keys, head_size]");
  call.check_shape(weights, {batch, queries, heads}, "[batch, queries, heads]");
  params.batch = call.bounded(q, batch, "sequences", kMaxSelectCount);
  params.queries = call.bounded(q, queries, "queries", kMaxSelectCount);
  params.heads = call.bounded(q, heads, "heads", kMaxSelectCount);
  params.keys = call.bounded(k, k.size(1), "keys", kMaxSelectCount);
  params.scale = call.finite("scale", scale);
  if (visible_tensor) {
    const Argument visible = call.argument("visible", *visible_tensor);
    call.check_shape(visible, {batch, queries}, "[batch, queries]");
    params.visible = indices(call, visible);
  }

  const Tensor scores = call.empty({batch, queries, params.keys}, torch_dtype(DType::kF32));
  if (scores.numel() == 0) return scores;
  const Argument keys = aligned_rows(call, k, 2, kVectorBytes);
  params.q = contiguous(call, q, kVectorBytes);
  params.k = keys.data();
  params.batch_stride = stride_of(keys, 0, head_size);
  params.key_stride = stride_of(keys, 1, head_size);
  params.weights = f32_values(call, weights);
  params.scores = output_data<float>(scores);
  call.launch([&](const auto& context) { return lanewise::indexer_scores(params, context); });
  return scores;
}

const Registration kOps = {
    {"topk(Tensor x, SymInt k) -> (Tensor, Tensor)", TORCH_BOX(&topk)},
    {"indexer_scores(Tensor q, Tensor k, Tensor weights, Tensor? visible, float scale) -> Tensor",
     TORCH_BOX(&indexer_scores)},
};

}  // namespace
}  // namespace lanewise::binding
