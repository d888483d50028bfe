// The expert layer on the GPU, as projections of the linear op. A row is one of a token's top-k slots.
#include "moe/gpu/experts.cuh"

namespace lanewise {

using linear_gpu::Pipeline;
using linear_gpu::Projection;

namespace moe {

using namespace gpu;

constexpr int kSlopeThreads = 128;

// A block takes one slot. From the gradient of its hidden values, not yet times the routing weight, it finds
// the gradients of that weight and of the slot's gates and ups.
__global__ void __launch_bounds__(kSlopeThreads)
    activation_backward(ExpertsBackwardParams params, const float* gate_up, const float* grad_hidden,
                        void* grad_gate_up) {
  pdl_wait_and_trigger();
  const ExpertsParams& layer = params.experts;
  const int64_t row = blockIdx.x, expert = layer.ids[row];
  const int inner = layer.down.k, hidden = layer.down.n;
  float grad_weight = 0.0f;
  if (linear_gpu::names_expert(expert, layer.down.experts)) {
    const float weight = load_float(layer.weights, row);
    for (int i = thread_id(); i < inner; i += kSlopeThreads) {
      const int64_t gate = 2 * row * inner + (layer.activation.interleaved ? 2 * i : i);
      const int64_t up = gate + (layer.activation.interleaved ? 1 : inner);
      const float grad = grad_hidden[row * inner + i];
      const Activation::Slopes slopes = layer.activation.slopes(gate_up[gate], gate_up[up]);
      const float activation = layer.activation(gate_up[gate], gate_up[up]);
      grad_weight += grad * activation;
      if (params.hidden) store_float(params.hidden, layer.dtype, row * inner + i, weight * activation);
      store_float(grad_gate_up, layer.dtype, gate, weight * grad * slopes.gate);
      store_float(grad_gate_up, layer.dtype, up, weight * grad * slopes.up);
    }
    const int64_t token = blockIdx.x / layer.top_k;
    for (int i = thread_id(); layer.down_bias.data && i < hidden; i += kSlopeThreads) {
      grad_weight += load_float({params.grad_out, layer.dtype}, token * hidden + i) *
                     load_float(layer.down_bias, expert * hidden + i);
    }
  }
  grad_weight = sum_over_block<kSlopeThreads>(grad_weight);
  if (thread_id() == 0) params.grad_weights[row] = grad_weight;
}

Pipeline pipeline_for(const ExpertsParams& layer, const Context& context) {
  return {context, layer.dtype, layer.tokens * layer.top_k, layer.top_k, layer.ids, layer.down.experts};
}

Projection gate_up_of(const Pipeline& pipeline, const ExpertsParams& layer) {
  return pipeline.describe(layer.gate_up, /*backward=*/false, layer.gate_up_bias,
                           {layer.x, layer.x_stride, layer.top_k});
}

// Runs gate and up, and gives finish(pipeline, down) the rest.
template <class Finish>
Status run_until_down(const ExpertsParams& params, linear_gpu::SortedRows sorted, const Context& context,
                      Finish finish) {
  const int64_t rows = int64_t{params.tokens} * params.top_k, inner = params.down.k;
  uint16_t* hidden = context.scratch.allocate<uint16_t>(rows * inner);
  Pipeline pipeline = pipeline_for(params, context);
  pipeline.take_sorted(sorted);
  Projection gate_up = gate_up_of(pipeline, params);
  gate_up.gated = true;
  gate_up.activation = params.activation;
  Projection down = pipeline.describe(params.down, /*backward=*/false, params.down_bias, {hidden, inner, 1});
  pipeline.connect(gate_up, down);
  LANEWISE_TRY(pipeline.project(gate_up, hidden, params.dtype));
  return finish(pipeline, down);
}

Status run_experts(const ExpertsParams& params, Residual residual, linear_gpu::SortedRows sorted,
                   const Context& context) {
  return run_until_down(params, sorted, context, [&](Pipeline& pipeline, const Projection& down) {
    return pipeline.project_and_combine(down, {params.top_k, params.weights, params.out, residual});
  });
}

Status run_experts_apart(const ExpertsParams& params, linear_gpu::SortedRows sorted, float* rows,
                         const Context& context) {
  return run_until_down(params, sorted, context, [&](Pipeline& pipeline, const Projection& down) {
    return pipeline.project(down, rows, DType::kF32);
  });
}

}  // namespace moe

Status experts(const ExpertsParams& params, const gpu::Context& context) {
  return moe::run_experts(params, {}, {}, context);
}

Status experts_backward(const ExpertsBackwardParams& params, const gpu::Context& context) {
  const ExpertsParams& layer = params.experts;
  const int64_t rows = int64_t{layer.tokens} * layer.top_k, inner = layer.down.k;
  float* gate_up = context.scratch.allocate<float>(rows * 2 * inner);
  float* grad_hidden = context.scratch.allocate<float>(rows * inner);
  void* grad_gate_up = params.grad_gate_up;
  if (!grad_gate_up) grad_gate_up = context.scratch.allocate<uint16_t>(rows * 2 * inner);

  Pipeline pipeline = moe::pipeline_for(layer, context);
  LANEWISE_TRY(pipeline.project(moe::gate_up_of(pipeline, layer), gate_up, DType::kF32));
  LANEWISE_TRY(pipeline.project(
      pipeline.describe(layer.down, /*backward=*/true, {}, {params.grad_out, layer.down.n, layer.top_k}),
      grad_hidden, DType::kF32));
  LANEWISE_TRY(gpu::launch<moe::activation_backward>(
      context, rows, moe::kSlopeThreads, moe::kSlopeThreads / gpu::kLanes * sizeof(float), params,
      static_cast<const float*>(gate_up), static_cast<const float*>(grad_hidden), grad_gate_up));
  return pipeline.project_and_combine(
      pipeline.describe(layer.gate_up, /*backward=*/true, {}, {grad_gate_up, 2 * inner, 1}),
      {layer.top_k, {}, params.grad_x});
}

}  // namespace lanewise
