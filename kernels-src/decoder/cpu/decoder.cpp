// The decode step's ops on the CPU, where a launch costs nothing: each calls the plain kernels in turn.
#include <cstring>

#include "arch/cpu/rows.h"
#include "decoder/params.h"
#include "tokenwise/params.h"

namespace lanewise {
namespace {

void* allocate(const cpu::Context& context, DType dtype, int64_t count) {
  return context.scratch.allocate<char>(count * size_of(dtype));
}

Status normalize(const Norm& norm, DType dtype, const void* x, int rows, int width, void* out,
                 const cpu::Context& context) {
  return rms_norm({dtype, rows, width, x, width, norm.weight, norm.epsilon, norm.weight_offset, out},
                  context);
}

Status multiply(const StepProduct& product, DType dtype, const void* x, int rows,
                const cpu::Context& context) {
  const Weights& weights = product.weights;
  return linear({dtype, weights, product.bias, false, x, weights.k, rows, 1, {}, 1, product.out}, context);
}

float* widened(const void* data, DType dtype, int count, const cpu::Context& context) {
  float* wide = context.scratch.allocate<float>(count);
  cpu::widen_row(context.isa, {data, dtype}, count, wide);
  return wide;
}

void add_residual(const Residual& residual, DType dtype, int count, void* out, const cpu::Context& context) {
  float* sums = widened(residual.data, dtype, count, context);
  cpu::add_row(context.isa, {out, dtype}, residual.scale, count, sums);
  cpu::narrow_row(context.isa, sums, count, dtype, out);
}

HeadRows contiguous_heads(void* data, const AttentionParams& params, int64_t heads) {
  const int64_t token_stride = heads * params.head_size;
  return {data, params.queries * token_stride, token_stride, params.head_size};
}

HeadRows new_heads(const AttentionParams& params, int heads, const cpu::Context& context) {
  const int64_t count = int64_t{params.batch} * params.queries * heads * params.head_size;
  return contiguous_heads(allocate(context, params.dtype, count), params, heads);
}

TokenRows token_rows(const HeadRows& rows) {
  return {rows.data, rows.batch_stride, rows.token_stride, rows.head_stride};
}

// Replaces q and k by their normalized and rotated copies.
Status prepare_heads(const StepAttentionParams& step, AttentionParams& params, const cpu::Context& context) {
  const auto normalize_heads = [&](const Norm& norm, HeadRows& rows, int heads) {
    const void* from = rows.data;
    rows = new_heads(params, heads, context);
    return normalize(norm, params.dtype, from, params.batch * params.queries * heads, params.head_size,
                     rows.data, context);
  };
  if (step.query_norm.weight) {
    LANEWISE_TRY(normalize_heads(step.query_norm, params.q, params.query_heads));
    LANEWISE_TRY(normalize_heads(step.key_norm, params.k, params.kv_heads));
  }
  if (!step.cos.data) return {};
  const auto rotated = [&](HeadRows& rows, int heads) {
    const TokenRows from = token_rows(rows);
    rows = new_heads(params, heads, context);
    return RotatedHeads{from, heads, rows.data};
  };
  return rotary(
      {params.dtype, params.batch, params.queries, params.head_size, rotated(params.q, params.query_heads),
       rotated(params.k, params.kv_heads), token_rows(step.cos), token_rows(step.sin), step.second_angles},
      context);
}

}  // namespace

Status step_projection(const StepProjectionParams& params, const cpu::Context& context) {
  const DType dtype = params.dtype;
  const StepProduct& first = params.products[0];
  const int size_k = first.weights.k, outputs = params.rows * first.weights.n;
  const void* x = params.x;
  if (params.norm.weight) {
    void* normalized = allocate(context, dtype, params.rows * size_k);
    LANEWISE_TRY(normalize(params.norm, dtype, x, params.rows, size_k, normalized, context));
    x = normalized;
  }
  if (params.gated) {
    const StepProduct up{params.products[1].weights, {}, allocate(context, dtype, outputs)};
    LANEWISE_TRY(multiply(first, dtype, x, params.rows, context));
    LANEWISE_TRY(multiply(up, dtype, x, params.rows, context));
    float* gates = widened(first.out, dtype, outputs, context);
    const float* ups = widened(up.out, dtype, outputs, context);
    for (int i = 0; i < outputs; ++i) gates[i] = swiglu()(gates[i], ups[i]);
    cpu::narrow_row(context.isa, gates, outputs, dtype, first.out);
    return {};
  }
  for (int i = 0; i < params.count; ++i)
    LANEWISE_TRY(multiply(params.products[i], dtype, x, params.rows, context));
  if (params.residual.data) add_residual(params.residual, dtype, outputs, first.out, context);
  return {};
}

Status routed_experts(const RoutedExpertsParams& params, const cpu::Context& context) {
  const ExpertsParams& layer = params.experts;
  const int count = params.router.n, hidden = params.router.k;
  LANEWISE_TRY(normalize(params.norm, layer.dtype, params.residual.data, layer.tokens, hidden,
                         params.normalized, context));
  void* logits = allocate(context, layer.dtype, layer.tokens * count);
  LANEWISE_TRY(
      multiply({params.router, params.router_bias, logits}, layer.dtype, layer.x, layer.tokens, context));
  LANEWISE_TRY(route({{logits, layer.dtype},
                      count,
                      layer.tokens,
                      count,
                      layer.top_k,
                      Scoring::kSoftmax,
                      params.renormalize,
                      1.0f,
                      {},
                      1,
                      1,
                      {},
                      params.ids,
                      params.weights},
                     context));
  LANEWISE_TRY(experts(layer, context));
  add_residual(params.residual, layer.dtype, layer.tokens * hidden, layer.out, context);
  return {};
}

Status step_attention(const StepAttentionParams& step, const cpu::Context& context) {
  AttentionParams params = step.attention;
  LANEWISE_TRY(prepare_heads(step, params, context));
  const auto at = [&](const HeadRows& rows, int batch, int token = 0, int head = 0) {
    const int64_t index = batch * rows.batch_stride + token * rows.token_stride + head * rows.head_stride;
    return cpu::element_at(rows.data, params.dtype, index);
  };
  for (int batch = 0; batch < params.batch; ++batch) {
    const CachedSequence cached(params, *step.place, step.lengths[0], step.lengths[1 + batch], batch);
    const size_t bytes = params.head_size * size_of(params.dtype);
    for (int token = 0; cached.keys > 0 && token < params.queries; ++token) {
      const int key = cached.keys - params.queries + token;
      for (int head = 0; head < params.kv_heads; ++head) {
        std::memcpy(at(cached.k, 0, key, head), at(params.k, batch, token, head), bytes);
        std::memcpy(at(cached.v, 0, key, head), at(params.v, batch, token, head), bytes);
      }
    }
    AttentionParams sequence = params;
    sequence.batch = 1;
    sequence.q.data = at(params.q, batch);
    sequence.out.data = at(params.out, batch);
    sequence.k = cached.k;
    sequence.v = cached.v;
    sequence.keys = cached.keys;
    LANEWISE_TRY(attention_forward(sequence, context));
  }
  return {};
}

}  // namespace lanewise
