#pragma once

#include "linear/activation.h"
#include "linear/params.h"

namespace lanewise {

enum class Scoring : int32_t { kSoftmax, kSigmoid, kSqrtSoftplus };

struct RouteParams {
  Floats logits;          // [tokens, experts], with experts contiguous.
  int64_t logits_stride;  // In elements.
  int tokens, experts, top_k;
  Scoring scoring;
  bool renormalize;  // Divide by the sum of the selected scores, plus 1e-20.
  float scale;

  // Selection ranks score + bias. With no bias and one group it ranks the logits, which order the same way
  // and do not saturate. A group ranks by the sum of its best two; top_k fits in the kept groups.
  Floats bias;  // [experts]
  int num_groups, top_groups;
  Indices given_ids;  // [tokens, top_k]. Replaces selection. An id out of range becomes -1, with weight 0.

  int32_t* ids;    // [tokens, top_k], best first.
  float* weights;  // [tokens, top_k]
};

// `route.given_ids` holds what the forward pass chose; its ids and weights are unused.
struct RouteBackwardParams {
  RouteParams route;
  const float* grad_weights;  // [tokens, top_k]
  void* grad_logits;          // [tokens, experts], contiguous, in the logits' dtype.
};

struct ExpertsParams {
  DType dtype;
  const void* x;      // [tokens, hidden], each row on a 16-byte boundary.
  int64_t x_stride;   // In elements.
  int tokens, top_k;  // Both above 0.
  Indices ids;        // [tokens, top_k]. A slot outside [0, experts) adds nothing.
  Floats weights;     // [tokens, top_k], contiguous.

  Weights gate_up;                 // [experts, 2 * inner, hidden]; inner and hidden are multiples of 8.
  Weights down;                    // [experts, hidden, inner]
  Floats gate_up_bias, down_bias;  // [experts, n], contiguous.
  Activation activation;

  void* out;  // [tokens, hidden], contiguous.
};

// The activations are recomputed, so the forward pass saves only its inputs. `experts.out` is unused.
struct ExpertsBackwardParams {
  ExpertsParams experts;
  const void* grad_out;  // [tokens, hidden], contiguous and 16-byte aligned.
  void* grad_x;          // [tokens, hidden], contiguous.
  float* grad_weights;   // [tokens, top_k]

  // Both or neither, for the gradients of gate_up and down. They are in dtype, and include the routing
  // weight. The row of a slot with no expert is not written.
  void* grad_gate_up = nullptr;  // [tokens * top_k, 2 * inner]
  void* hidden = nullptr;        // [tokens * top_k, inner]
};

// Slot s reads row s / slots_per_row. Rows start on 16-byte boundaries, and are padded to a multiple of 8.
struct SlotRows {
  const void* data;
  int64_t stride;  // In elements.
  int features, slots_per_row;
};

// out[e] is the sum of the outer products of grad and x, over the slots whose id is e.
struct WeightGradientParams {
  DType dtype;
  SlotRows grad, x;  // x.features is a multiple of 8.
  Indices ids;
  int slots, experts;
  void* out;  // [experts, grad.features, x.features], contiguous.
};

Status route(const RouteParams& params, const cpu::Context& context);
Status route(const RouteParams& params, const gpu::Context& context);
Status route_backward(const RouteBackwardParams& params, const cpu::Context& context);
Status route_backward(const RouteBackwardParams& params, const gpu::Context& context);
Status experts(const ExpertsParams& params, const cpu::Context& context);
Status experts(const ExpertsParams& params, const gpu::Context& context);
Status experts_backward(const ExpertsBackwardParams& params, const cpu::Context& context);
Status experts_backward(const ExpertsBackwardParams& params, const gpu::Context& context);
Status weight_gradient(const WeightGradientParams& params, const cpu::Context& context);
Status weight_gradient(const WeightGradientParams& params, const gpu::Context& context);

}  // namespace lanewise
