// Attention on e4m3 inputs, and attention that rounds its inputs to int8.
#include "attention/eight_bit/params.h"
#include "ops/attention.h"

namespace lanewise::binding {
namespace {

AttentionParams describe(Call& call, const Qkv& qkv, std::optional<double> scale, bool causal, DType dtype) {
  check_batched(call, qkv.q);
  call.head_size(qkv.q, kMaxHeadSize);
  return describe_dense(call, qkv, {std::nullopt, scale, causal, -1, -1, 0.0, dtype}, std::nullopt,
                        std::nullopt);
}

Tensor attend(Call& call, const Qkv& qkv, EightBitParams params) {
  AttentionParams& attention = params.attention;
  const Tensor out = call.empty(qkv.q.sizes, torch_dtype(attention.dtype));
  if (qkv.q.empty()) return out;
  if (qkv.k.empty()) return zeroed(out);
  attention.q = input_rows(call, qkv.q);
  attention.k = input_rows(call, qkv.k);
  attention.v = input_rows(call, qkv.v);
  attention.out = output_rows(out, qkv.q);
  call.launch([&](const auto& context) { return eight_bit_attention(params, context); });
  return out;
}

float positive(const Call& call, const char* name, double value) {
  const float scale = call.finite(name, value);
  call.check(scale > 0, name, " is ", value, ", but must be positive in float32");
  return scale;
}

Tensor fp8_attention(Tensor q, Tensor k, Tensor v, double q_scale, double k_scale, double v_scale,
                     std::optional<double> scale, bool causal) {
  Call call("fp8_attention", "q", q);
  const Qkv qkv{call.argument("q", q), call.argument("k", k), call.argument("v", v)};
  call.check_dtype(qkv.q, torch_e4m3());
  AttentionParams params = describe(call, qkv, scale, causal, DType::kBF16);
  const double product = double{positive(call, "q_scale", q_scale)} * positive(call, "k_scale", k_scale);
  params.scale = call.finite("q_scale * k_scale * softmax_scale", product * params.scale);
  params.value_scale = positive(call, "v_scale", v_scale);
  return attend(call, qkv, {params, true, false});
}

Tensor int8_attention(Tensor q, Tensor k, Tensor v, std::optional<double> scale, bool causal, bool fp8_v) {
  Call call("int8_attention", "q", q);
  const Qkv qkv{call.argument("q", q), call.argument("k", k), call.argument("v", v)};
  return attend(call, qkv, {describe(call, qkv, scale, causal, call.activation_dtype(qkv.q)), false, fp8_v});
}

const Registration kOps = {
    {"fp8_attention(Tensor q, Tensor k, Tensor v, float q_scale, float k_scale, float v_scale, "
     "float? softmax_scale, bool causal) -> Tensor",
     TORCH_BOX(&fp8_attention)},
    {"int8_attention(Tensor q, Tensor k, Tensor v, float? softmax_scale, bool causal, bool fp8_v) -> Tensor",
     TORCH_BOX(&int8_attention)},
};

}  // namespace
}  // namespace lanewise::binding
