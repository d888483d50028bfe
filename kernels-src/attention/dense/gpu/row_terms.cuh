// The backward pass's preprocessing: each row's lse and delta, and the sinks' gradient, which needs only
// those.
#pragma once

#include "attention/dense/gpu/backward_problem.cuh"

namespace lanewise::attention {

inline constexpr int kTermThreads = 256, kTermLanes = 8, kTermRows = kTermThreads / kTermLanes;

// Eight lanes take a row.
template <class T>
__global__ void __launch_bounds__(kTermThreads) find_row_terms(BackwardProblem problem, int64_t rows) {
  using namespace gpu;
  pdl_wait_and_trigger();
  const AttentionParams& params = problem.params;
  const uint32_t number = blockIdx.x * kTermRows + threadIdx.x / kTermLanes;
  uint32_t batch = lesser<uint32_t>(number, rows - 1);
  const int member = take_digit(batch, problem.grid.gqa_group), token = take_digit(batch, params.queries);
  const int head = take_digit(batch, params.kv_heads) * problem.grid.gqa_group + member;
  using Element = ElementOf<T>;
  const auto* outs = reinterpret_cast<const Vector16*>(address_of<Element>(params.out, batch, token, head));
  const auto* grads =
      reinterpret_cast<const Vector16*>(address_of<Element>(problem.grad_out, batch, token, head));

  // A padding row's output is 0, and its gradient may hold anything.
  const auto term = [](float out, float grad) { return out == 0.0f ? 0.0f : out * grad; };
  constexpr int kElements = kVectorBytes / sizeof(Element);
  float delta = 0.0f;
  for (int i = threadIdx.x % kTermLanes; i < params.head_size / kElements; i += kTermLanes) {
    const Vector16 out = outs[i], grad = grads[i];
    LANEWISE_UNROLL
    for (int w = 0; w < 4; ++w) {
      if constexpr (kIsF32<T>) {
        delta += term(bit_cast<float>(out.word[w]), bit_cast<float>(grad.word[w]));
      } else {
        const float2 o = unpack<T>(out.word[w]), g = unpack<T>(grad.word[w]);
        delta += term(o.x, g.x) + term(o.y, g.y);
      }
    }
  }
  delta = reduce_lanes<kTermLanes>(delta, Sum{});
  if (number >= rows || threadIdx.x % kTermLanes != 0) return;
  const int64_t row = (int64_t{batch} * params.query_heads + head) * params.queries + token;
  const SplitLse split = params.split_lse[row];
  const bool has_shift = is_large(split.max) && split.log_sum != -kInfinity;
  problem.shifts[number] = has_shift ? split.max : 0.0f;
  const float lse = RowTerms::marked(has_shift ? split.log_sum : split.max + split.log_sum, has_shift);
  problem.terms[number] = {lse == -kInfinity ? kInfinity : lse, delta};
}

// A sink is a key whose value is 0, so its dS is -P delta. A block takes one head.
__global__ void __launch_bounds__(kTermThreads)
    sum_sink_gradients(BackwardProblem problem, float* grad_sinks) {
  using namespace gpu;
  pdl_wait_and_trigger();
  const AttentionParams& params = problem.params;
  const int gqa_group = problem.grid.gqa_group, head = blockIdx.x;
  const float sink = to_base_2(load_float(params.sinks, head));
  float sum = 0.0f;
  for (int batch = 0; batch < params.tensor_batch(); ++batch) {
    for (int token = thread_id(); token < params.queries; token += kTermThreads) {
      const int64_t row = problem.first_row(batch, head / gqa_group) + token * gqa_group + head % gqa_group;
      const RowTerms terms = problem.terms[row];
      // The lse of a huge sink may have rounded to far below it.
      const float exponent = lesser(sink - problem.shifts[row] - terms.lse, 0.0f);
      sum -= fast_exp2(exponent) * terms.delta;
    }
  }
  sum = sum_over_block<kTermThreads>(sum);
  if (thread_id() == 0) grad_sinks[head] = sum;
}

}  // namespace lanewise::attention
