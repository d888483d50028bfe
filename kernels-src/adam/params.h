#pragma once

#include "arch/context.h"

namespace lanewise {

// One contiguous run of host elements, with any alignment.
struct AdamRun {
  int64_t count;
  DType param_dtype, grad_dtype;
  void* param;    // Written, and read too unless there is a master.
  float* master;  // The f32 value of a 16-bit param, or null.
  void* upload;   // Gets the new param too, or is null. It or `param` may be the memory of `grad`.
  const void* grad;
  float* exp_avg;
  float* exp_avg_sq;
  int64_t step;  // From 1.
  // Stochastic rounding hashes (seed, step, first_element + i), so no split into runs or threads changes it.
  uint64_t seed;
  int64_t first_element;
};

struct AdamParams {
  const AdamRun* runs;
  int64_t run_count;
  double lr, beta1, beta2, eps, weight_decay;
  float grad_scale;  // Multiplies every gradient first: clipping and loss scaling.
  bool stochastic;   // Round 16-bit params without bias, rather than to nearest.
};

Status adamw_step(const AdamParams& params, const cpu::Context& context);

// Over every element of some contiguous host tensors, in f64.
struct SquaresParams {
  const Floats* tensors;
  const int64_t* counts;
  int64_t tensor_count;
  double* total;
};

Status sum_of_squares(const SquaresParams& params, const cpu::Context& context);

}  // namespace lanewise
