#pragma once

#include "arch/context.h"

namespace lanewise {

// SplitMix64's step, a bijection. A resumed run must draw the same noise, so it may never change.
LANEWISE_INLINE uint64_t split_mix(uint64_t x) {
  x += 0x9E3779B97F4A7C15;
  x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
  x = (x ^ x >> 27) * 0x94D049BB133111EB;
  return x ^ x >> 31;
}

// One contiguous run of host elements, with any alignment.
struct AdamRun {
  int64_t count;
  DType param_dtype, grad_dtype;
  void* param;  // Null if only the master is kept on the host.
  // The f32 copy of a 16-bit param, or null. Where it does not round to `param`, `param` is used.
  float* master;
  void* upload;  // A second destination for the new param, or null. It may alias `grad`.
  const void* grad;
  float* exp_avg;
  float* exp_avg_sq;
  int64_t group;
  int64_t step;  // From 1.
  // Stochastic rounding hashes (seed, step, first_element + i), so no split into runs or threads changes it.
  uint64_t seed;
  int64_t first_element;
};

struct AdamGroup {
  double lr, beta1, beta2, eps, weight_decay;
  bool stochastic;  // Round 16-bit params without bias, rather than to nearest.
};

struct AdamParams {
  const AdamRun* runs;
  int64_t run_count;
  const AdamGroup* groups;
  float grad_scale;  // Multiplies every gradient first: clipping and loss scaling.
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
