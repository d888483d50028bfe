// RMS norm and rotary embedding, for the layers that stand in for transformers' own.
#include "binding/layout.h"
#include "tokenwise/params.h"

namespace lanewise::binding {
namespace {

Tensor normalize(Tensor x_tensor, OptionalTensor weight_tensor, double epsilon, double weight_offset) {
  Call call("rms_norm", "x", x_tensor);
  const Argument x = call.argument("x", x_tensor);
  RmsNormParams params{};
  params.dtype = call.activation_dtype(x);
  call.check(x.dims() > 0 && x.size(-1) % 8 == 0, x, " must have a width that is a multiple of 8");
  if (weight_tensor) {
    const Argument weight = call.argument("weight", *weight_tensor);
    if (weight.dtype != torch_dtype(DType::kF32)) call.check_same_dtype(weight, x);
    call.check_shape(weight, {x.size(-1)}, "[width]");
    params.weight = {contiguous(call, weight, weight_alignment(call, weight)), call.float_dtype(weight)};
  }
  params.rows = call.bounded(x, row_count(x), "rows", kMaxTokenwiseRows);
  params.width = call.bounded(x, x.size(-1), "channels", kMaxTokenwiseWidth);
  params.epsilon = call.finite("epsilon", epsilon);
  params.weight_offset = call.finite("weight_offset", weight_offset);

  Tensor out = call.empty(x.sizes, x.dtype);
  if (x.empty()) return out;
  const Rows rows = vector_rows(call, x);
  params.x = rows.data;
  params.x_stride = rows.stride;
  params.out = output_data(out);
  call.launch([&](const auto& context) { return rms_norm(params, context); });
  return out;
}

// [batch, heads, tokens, channels], or the same with no heads. A dimension of size 1 is broadcast.
TokenRows token_rows(Call& call, const Argument& argument) {
  if (argument.empty()) return {};
  const int last = argument.dims() - 1;
  const Argument aligned = aligned_rows(call, argument, last, kVectorBytes);
  return {aligned.data(), stride_of(aligned, 0, 0), stride_of(aligned, last - 1, 0),
          last == 3 ? stride_of(aligned, 1, 0) : 0};
}

// Shaped as `model`, but with each token's heads adjacent in memory, as a projection leaves them.
Tensor empty_heads(const Call& call, const Argument& model) {
  const int64_t heads = model.size(1), tokens = model.size(2), size = model.size(3);
  return restrided(call.empty({model.size(0), tokens, heads, size}, model.dtype), model.sizes,
                   {tokens * heads * size, size, heads * size, 1});
}

std::tuple<Tensor, Tensor> rotate(Tensor q_tensor, Tensor k_tensor, Tensor cos_tensor, Tensor sin_tensor) {
  Call call("rotary", "q", q_tensor);
  const Argument q = call.argument("q", q_tensor), k = call.argument("k", k_tensor);
  const Argument cos = call.argument("cos", cos_tensor), sin = call.argument("sin", sin_tensor);
  RotaryParams params{};
  params.dtype = call.activation_dtype(q);
  for (const Argument* other : {&k, &cos, &sin}) call.check_same_dtype(*other, q);
  call.check(q.dims() == 4 && q.size(3) % 16 == 0, q,
             " must have shape [batch, heads, tokens, head_size], with a head size that 16 divides");
  const int64_t batch = q.size(0), tokens = q.size(2), size = q.size(3);
  call.check_shape(k, {batch, kAnySize, tokens, size}, "[batch, heads, tokens, head_size]");
  call.check(cos.dims() == 3 && (cos.size(0) == batch || cos.size(0) == 1) && cos.size(1) == tokens &&
                 (cos.size(2) == size || cos.size(2) == size / 2),
             cos, " must have shape [batch or 1, tokens, head_size or half of it] for ", q);
  call.check_shape(sin, cos.sizes, "cos.shape");
  call.bounded(q, batch * tokens, "tokens", kMaxTokenwiseRows);
  call.bounded(q, (q.size(1) + k.size(1)) * size, "channels with k", kMaxTokenwiseWidth);

  Tensor q_out = empty_heads(call, q), k_out = empty_heads(call, k);
  if (!q.empty() || !k.empty()) {
    params.batch = static_cast<int>(batch);
    params.tokens = static_cast<int>(tokens);
    params.head_size = static_cast<int>(size);
    params.q = {token_rows(call, q), static_cast<int>(q.size(1)), output_data(q_out)};
    params.k = {token_rows(call, k), static_cast<int>(k.size(1)), output_data(k_out)};
    params.cos = token_rows(call, cos);
    params.sin = token_rows(call, sin);
    params.second_angles = static_cast<int>(cos.size(2) - size / 2);
    call.launch([&](const auto& context) { return rotary(params, context); });
  }
  return {std::move(q_out), std::move(k_out)};
}

const Registration kOps = {
    {"rms_norm(Tensor x, Tensor? weight, float epsilon, float weight_offset) -> Tensor",
     TORCH_BOX(&normalize)},
    {"rotary(Tensor q, Tensor k, Tensor cos, Tensor sin) -> (Tensor, Tensor)", TORCH_BOX(&rotate)},
};

}  // namespace
}  // namespace lanewise::binding
