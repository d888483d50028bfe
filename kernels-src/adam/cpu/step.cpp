// AdamW on the CPU. The runs are concatenated and cut into equal tasks, so their sizes do not matter.

// Every instruction set must give the same bits, so only the multiply-adds that are written out may fuse.
#if defined(__clang__)
#pragma clang fp contract(off)
#else
#pragma GCC optimize("fp-contract=off")
#endif

#include <algorithm>
#include <cmath>

#include "adam/params.h"
#include "arch/cpu/tasks.h"

namespace lanewise::cpu {

// Each is computed in f64 and rounded once.
struct AdamScalars {
  float grad_scale, beta1, one_minus_beta1, beta2, one_minus_beta2, eps, decay;
  float step_size, root_of_correction2;
  bool stochastic;
  uint64_t noise_key;
};

}  // namespace lanewise::cpu

#define LANEWISE_SIMD_SOURCE "adam/cpu/step_simd.h"
#include "arch/cpu/for_each_isa.h"

namespace lanewise {
namespace {

// Long tasks suit the hardware prefetchers, but threads finish together only if each has many tasks.
constexpr int64_t task_elements_for(int64_t total, int threads) {
  constexpr int64_t kShort = 1 << 14, kLong = 1 << 16, kTasksPerThread = 16;
  return total >= kLong * kTasksPerThread * threads ? kLong : kShort;
}

cpu::AdamScalars scalars_at(const AdamGroup& group, int64_t step, float grad_scale) {
  cpu::AdamScalars scalars{};
  scalars.grad_scale = grad_scale;
  scalars.beta1 = static_cast<float>(group.beta1);
  scalars.one_minus_beta1 = static_cast<float>(1 - group.beta1);
  scalars.beta2 = static_cast<float>(group.beta2);
  scalars.one_minus_beta2 = static_cast<float>(1 - group.beta2);
  scalars.eps = static_cast<float>(group.eps);
  scalars.decay = static_cast<float>(1 - group.lr * group.weight_decay);
  scalars.step_size = static_cast<float>(-group.lr / (1 - std::pow(group.beta1, step)));
  scalars.root_of_correction2 = static_cast<float>(std::sqrt(1 - std::pow(group.beta2, step)));
  scalars.stochastic = group.stochastic;
  return scalars;
}

}  // namespace

Status adamw_step(const AdamParams& params, const cpu::Context& context) {
  int64_t* starts = context.scratch.allocate<int64_t>(params.run_count + 1);
  starts[0] = 0;
  for (int64_t i = 0; i < params.run_count; ++i) starts[i + 1] = starts[i] + params.runs[i].count;
  const int64_t total = starts[params.run_count], task_elements = task_elements_for(total, context.threads);

  const auto update_elements = LANEWISE_FOR_ISA(context.isa, update_elements);
  cpu::for_each_task(context, ceil_div(total, task_elements), [&](int64_t task, int64_t) {
    const int64_t begin = task * task_elements, end = lesser(begin + task_elements, total);
    int64_t i = std::upper_bound(starts, starts + params.run_count, begin) - starts - 1;
    int64_t group = -1, step = 0;
    cpu::AdamScalars scalars{};
    for (; starts[i] < end; ++i) {
      const AdamRun& run = params.runs[i];
      if (run.group != group || run.step != step)
        scalars = scalars_at(params.groups[group = run.group], step = run.step, params.grad_scale);
      if (scalars.stochastic) scalars.noise_key = split_mix(split_mix(run.seed) + step);
      update_elements(run, scalars, greater<int64_t>(begin - starts[i], 0),
                      lesser(end - starts[i], run.count));
    }
  });
  return {};
}

}  // namespace lanewise
