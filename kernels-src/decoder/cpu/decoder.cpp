// The decode step's ops on the CPU, where a launch costs nothing: each calls the plain kernels in turn.
#include <cmath>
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
  return rms_norm({dtype, rows, width, x, width, {norm.weight, dtype}, norm.epsilon, norm.weight_offset, out},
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

float sigmoid(float x) { return 1.0f / (1.0f + std::exp(-x)); }

const void* gated_inputs(const StepProjectionParams& params, int size_k, const cpu::Context& context) {
  const InputGate& gate = params.gate;
  float *x = widened(params.x, params.dtype, params.rows * size_k, context),
        *gates = context.scratch.allocate<float>(gate.head_size);
  for (int i = 0; i < params.rows * size_k; i += gate.head_size) {
    cpu::widen_row(context.isa, {cpu::element_at(gate.data, params.dtype, gate.index(i)), params.dtype},
                   gate.head_size, gates);
    for (int j = 0; j < gate.head_size; ++j) x[i + j] *= sigmoid(gates[j]);
  }
  void* out = allocate(context, params.dtype, params.rows * size_k);
  cpu::narrow_row(context.isa, x, params.rows * size_k, params.dtype, out);
  return out;
}

Status normalize_for_router(const RoutedExpertsParams& params, void* out, const cpu::Context& context) {
  const DType dtype = params.experts.dtype;
  const int hidden = params.router.k;
  float* weight = widened(params.router_norm, dtype, hidden, context);
  for (int i = 0; i < hidden; ++i) weight[i] = (weight[i] + params.norm.weight_offset) * params.router_scale;
  return rms_norm({dtype,
                   params.experts.tokens,
                   hidden,
                   params.residual.data,
                   hidden,
                   {weight},
                   params.norm.epsilon,
                   0.0f,
                   out},
                  context);
}

// Adds the shared expert's weighted output to that of the routed ones.
Status add_shared_expert(const RoutedExpertsParams& params, const cpu::Context& context) {
  const ExpertsParams& layer = params.experts;
  const DType dtype = layer.dtype;
  const int hidden = params.router.k;
  void *inner = allocate(context, dtype, layer.tokens * params.shared.down.k),
       *rows = allocate(context, dtype, layer.tokens * hidden),
       *logits = allocate(context, dtype, layer.tokens);
  Weights router = params.router;
  router.data = static_cast<const uint8_t*>(params.shared.router);
  router.n = 1;
  LANEWISE_TRY(multiply({router, {}, logits}, dtype, layer.x, layer.tokens, context));
  LANEWISE_TRY(step_projection(shared_gate_up(params, inner), context));
  LANEWISE_TRY(step_projection(shared_projection(params, inner, params.shared.down, rows), context));
  float* sums = widened(layer.out, dtype, layer.tokens * hidden, context);
  for (int token = 0; token < layer.tokens; ++token) {
    cpu::add_row(context.isa, {cpu::element_at(rows, dtype, token * hidden), dtype},
                 sigmoid(cpu::value_at({logits, dtype}, token)), hidden, sums + token * hidden);
  }
  cpu::narrow_row(context.isa, sums, layer.tokens * hidden, dtype, layer.out);
  return {};
}

void* head_at(const HeadRows& rows, DType dtype, int batch, int token = 0, int head = 0) {
  return cpu::element_at(rows.data, dtype,
                         batch * rows.batch_stride + token * rows.token_stride + head * rows.head_stride);
}

TokenRows token_rows(const HeadRows& rows) {
  return {rows.data, rows.batch_stride, rows.token_stride, rows.head_stride};
}

// Replaces `rows` by a normalized and rotated copy. With a null `norm` they are values, which are not
// rotated.
Status prepare_heads(const StepAttentionParams& step, const Norm* norm, int heads, HeadRows& rows,
                     const cpu::Context& context) {
  const AttentionParams& params = step.attention;
  const DType dtype = params.dtype;
  const int size = params.head_size;
  const int64_t token_stride = int64_t{heads} * size, count = int64_t{params.batch} * params.queries * heads;
  const HeadRows from = rows;
  rows = {allocate(context, dtype, count * size), params.queries * token_stride, token_stride, size};
  for (int64_t i = 0; i < count; ++i) {
    const void* head =
        head_at(from, dtype, i / heads / params.queries, i / heads % params.queries, i % heads);
    void* out = cpu::element_at(rows.data, dtype, i * size);
    if (step.key_norm.weight) {
      LANEWISE_TRY(
          normalize(norm ? *norm : Norm{nullptr, step.key_norm.epsilon}, dtype, head, 1, size, out, context));
    } else {
      std::memcpy(out, head, size * size_of(dtype));
    }
  }
  if (!step.rotated || !norm) return {};
  void* turned = allocate(context, dtype, count * step.rotated);
  LANEWISE_TRY(rotary({dtype,
                       params.batch,
                       params.queries,
                       step.rotated,
                       {token_rows(rows), heads, turned},
                       {},
                       token_rows(step.cos),
                       token_rows(step.sin),
                       step.second_angles},
                      context));
  for (int64_t i = 0; i < count; ++i) {
    std::memcpy(cpu::element_at(rows.data, dtype, i * size), cpu::element_at(turned, dtype, i * step.rotated),
                step.rotated * size_of(dtype));
  }
  return {};
}

}  // namespace

Status step_projection(const StepProjectionParams& params, const cpu::Context& context) {
  const DType dtype = params.dtype;
  const StepProduct& first = params.products[0];
  const int size_k = first.weights.k, outputs = params.rows * first.weights.n;
  const void* x = params.gate.data ? gated_inputs(params, size_k, context) : params.x;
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
    for (int i = 0; i < outputs; ++i) gates[i] = params.activation(gates[i], ups[i]);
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
  void* routed = allocate(context, layer.dtype, layer.tokens * hidden);
  LANEWISE_TRY(normalize_for_router(params, routed, context));
  LANEWISE_TRY(
      multiply({params.router, params.router_bias, logits}, layer.dtype, routed, layer.tokens, context));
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
  for (int i = 0; params.expert_scales.data && i < layer.tokens * layer.top_k; ++i)
    params.weights[i] *= cpu::value_at(params.expert_scales, params.ids[i]);
  LANEWISE_TRY(experts(layer, context));
  if (params.shared.router) LANEWISE_TRY(add_shared_expert(params, context));
  if (params.adds_residual)
    add_residual(params.residual, layer.dtype, layer.tokens * hidden, layer.out, context);
  return {};
}

Status step_attention(const StepAttentionParams& step, const cpu::Context& context) {
  AttentionParams params = step.attention;
  LANEWISE_TRY(prepare_heads(step, &step.query_norm, params.query_heads, params.q, context));
  LANEWISE_TRY(prepare_heads(step, &step.key_norm, params.kv_heads, params.k, context));
  if (step.normalizes_values) LANEWISE_TRY(prepare_heads(step, nullptr, params.kv_heads, params.v, context));
  const auto from = [&](int batch, HeadRows rows) {
    rows.data = head_at(rows, params.dtype, batch);
    return rows;
  };
  for (int batch = 0; batch < params.batch; ++batch) {
    const CachedSequence cached(params, *step.place, step.lengths[0], step.lengths[1 + batch], batch);
    const int64_t length = cached.keys - params.queries;  // Below 0, nothing is appended or seen.
    AttentionParams sequence = params;
    sequence.batch = 1;
    sequence.q = from(batch, params.q);
    sequence.out = from(batch, params.out);
    sequence.k = cached.k;
    sequence.v = cached.v;
    sequence.keys = cached.keys;
    sequence.cache.lengths = {&length, true};
    sequence.cache.appended = params.queries;
    sequence.k_descale.data += batch * params.k_descale.batch_stride;
    sequence.v_descale.data += batch * params.v_descale.batch_stride;
    LANEWISE_TRY(attention_append({sequence, from(batch, params.k), from(batch, params.v)}, context));
    LANEWISE_TRY(attention_forward(sequence, context));
  }
  return {};
}

}  // namespace lanewise
