// A decoder layer's decode step, as few launches. docs/architecture.md draws how the ops fit together.
#pragma once

#include "attention/params.h"
#include "moe/params.h"

namespace lanewise {

inline constexpr int kMaxStepRows = 8, kMaxStepProducts = 4, kMaxNormalizedWidth = 16384;
inline constexpr int kMaxRoutedExperts = 512, kMaxRoutedTopK = 16;
inline constexpr int kMaxPostNormWidth = 8192;

// x / sqrt(mean(x^2) + epsilon) * (weight + weight_offset). A null weight means no norm.
struct Norm {
  const void* weight = nullptr;  // In x's dtype, and 16-byte aligned on a GPU.
  float epsilon = 0.0f, weight_offset = 0.0f;
};

// Each element of x is multiplied by the sigmoid of one of these. They come in heads, in x's dtype.
struct InputGate {
  const void* data = nullptr;  // Null for no gate. Each head starts on a 16-byte boundary.
  int head_size = 0;           // A multiple of 8, which divides K.
  int64_t head_stride = 0;

  LANEWISE_INLINE int64_t index(uint32_t element) const {
    return element / head_size * head_stride + element % head_size;
  }
};

struct StepProduct {
  Weights weights;  // One matrix, with K contiguous.
  Floats bias;
  void* out;  // [rows, N], contiguous.
};

// Up to four matrices of one K, times the same rows.
struct StepProjectionParams {
  DType dtype;
  const void* x;  // [rows, K], contiguous and 16-byte aligned.
  int rows;       // From 1 to kMaxStepRows.
  Norm norm;
  StepProduct products[kMaxStepProducts];
  int count;
  // The two products are a gate and an up, with one format, the same strides and no bias. Only the first has
  // an `out`.
  bool gated;
  Activation activation = swiglu();
  Residual residual;  // Only with one product.
  InputGate gate;     // Only with no norm.
};

// A SwiGLU that every token takes, weighted by the sigmoid of one more logit.
struct SharedExpert {
  const void* router = nullptr;  // [hidden], dense and 16-byte aligned. Null if there is no such expert.
  Weights gate, up, down;        // As step_projection takes them.
};

// Norm, softmax router, experts and residual.
struct RoutedExpertsParams {
  ExpertsParams experts;  // Of at most kMaxStepRows tokens.
  // What `experts` reads as x, ids and weights. The router writes them.
  void* normalized;
  int32_t* ids;
  float* weights;
  Norm norm;
  Residual residual;   // Its data is the input too.
  bool adds_residual;  // True with a shared expert.
  Weights router;      // Dense [E, hidden], with hidden contiguous.
  // The router's input has this in place of the norm's weight, and is multiplied by `router_scale`.
  const void* router_norm;
  float router_scale;
  Floats router_bias;
  bool renormalize;
  Floats expert_scales;  // [E]. They multiply the chosen weights.
  int32_t* counter;  // Holds 0 before and after. A GPU's blocks count on it to find which of them is last.
  SharedExpert shared;
};

inline StepProjectionParams shared_projection(const RoutedExpertsParams& params, const void* x,
                                              const Weights& weights, void* out) {
  StepProjectionParams step{};
  step.dtype = params.experts.dtype;
  step.x = x;
  step.rows = params.experts.tokens;
  step.products[step.count++] = {weights, {}, out};
  return step;
}

inline StepProjectionParams shared_gate_up(const RoutedExpertsParams& params, void* hidden) {
  StepProjectionParams step = shared_projection(params, params.residual.data, params.shared.gate, hidden);
  step.norm = params.norm;
  step.products[step.count++].weights = params.shared.up;
  step.gated = true;
  return step;
}

// out = (residual + norm(x) * weight) * scale. With y, x is first replaced by norm(x) * x_weight + norm(y) *
// y_weight. All but the scale are in one dtype, contiguous, and 16-byte aligned on a GPU.
struct PostNormParams {
  DType dtype;
  int rows, width;               // From 1 to kMaxStepRows, and a multiple of 8 up to kMaxPostNormWidth.
  const void *residual, *x, *y;  // [rows, width]
  const void *weight, *x_weight, *y_weight;  // [width]
  float epsilon;
  Floats scale;  // One value, or none for 1.
  void* out;
};

// Where a layer's cache is. It is read on the device, so a captured graph can follow a cache that moves.
struct CachePlace {
  int64_t address;   // Of [2, batch, kv_heads, capacity, head_size]: keys, then values.
  int64_t capacity;  // In tokens.
  int64_t first;     // The position of the token at index 0.
};

// Normalizes and rotates the heads of q and k, appends k and v, and attends causally.
struct StepAttentionParams {
  // Its k and v are the new tokens', in its dtype, and its kv_format is the cache's. `keys` is a hint of how
  // many the cache holds: no result depends on it.
  AttentionParams attention;
  const CachePlace* place;
  const int64_t* lengths;     // The tokens so far, padding included, and then each sequence's left padding.
  Norm query_norm, key_norm;  // Both or neither.
  bool normalizes_values;     // Only with those: by their epsilon, and with no weight.
  // Rotary turns each head's first `rotated` channels, as RotaryParams turns a whole head. Null for none.
  HeadRows cos, sin;
  int rotated, second_angles;
};

// One sequence's keys and values, with the new ones last.
struct CachedSequence {
  HeadRows k, v;
  int keys;  // 0 if the lengths do not fit the cache. Nothing is then read or written.

  LANEWISE_INLINE CachedSequence(const AttentionParams& params, CachePlace place, int64_t length,
                                 int64_t padding, int batch) {
    const int64_t start = greater<int64_t>(padding - place.first, 0),
                  end = length - place.first + params.queries;
    keys = start + params.queries <= end && end <= place.capacity ? static_cast<int>(end - start) : 0;
    const int64_t head_stride = place.capacity * params.head_size,
                  batch_stride = params.kv_heads * head_stride;
    const auto rows_of = [&](int64_t sequence) {
      const int64_t offset = (sequence * batch_stride + start * params.head_size) * params.kv_element_bytes();
      return HeadRows{reinterpret_cast<void*>(place.address + offset), 0, params.head_size, head_stride};
    };
    k = rows_of(batch);
    v = rows_of(params.batch + batch);
  }
};

Status step_projection(const StepProjectionParams& params, const cpu::Context& context);
Status step_projection(const StepProjectionParams& params, const gpu::Context& context);
Status routed_experts(const RoutedExpertsParams& params, const cpu::Context& context);
Status routed_experts(const RoutedExpertsParams& params, const gpu::Context& context);
Status post_norm(const PostNormParams& params, const cpu::Context& context);
Status post_norm(const PostNormParams& params, const gpu::Context& context);
Status step_attention(const StepAttentionParams& params, const cpu::Context& context);
Status step_attention(const StepAttentionParams& params, const gpu::Context& context);

}  // namespace lanewise
