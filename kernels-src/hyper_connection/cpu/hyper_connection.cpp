// Hyper-connections on the CPU.
#include "arch/cpu/rows.h"
#include "arch/cpu/tasks.h"
#include "hyper_connection/cpu/mix.h"

#define LANEWISE_SIMD_SOURCE "hyper_connection/cpu/kernels_simd.h"
#include "arch/cpu/for_each_isa.h"

namespace lanewise {
namespace {

template <class Params>
Status for_each_token(const Params& params, const cpu::Context& context, void (*body)(Params, int64_t)) {
  context.parallel_for(params.x.tokens, cpu::grain_for(params.x.token_size()),
                       [&](int64_t begin, int64_t end) {
                         for (int64_t token = begin; token < end; ++token) body(params, token);
                       });
  return {};
}

}  // namespace

Status hyper_connection_mix(const MixParams& params, const cpu::Context& context) {
  using cpu::kMixTokens;
  const auto project_tokens = LANEWISE_FOR_ISA(context.isa, project_tokens);
  cpu::for_each_task(context, ceil_div(params.x.tokens, kMixTokens), [&](int64_t task, int64_t) {
    const int64_t first = task * kMixTokens;
    const int tokens = static_cast<int>(lesser<int64_t>(kMixTokens, params.x.tokens - first));
    cpu::MixSums sums[kMixTokens] = {};
    project_tokens(params, first, tokens, sums);
    for (int t = 0; t < tokens; ++t) cpu::write_mix(params, first + t, sums[t]);
  });
  return {};
}

Status hyper_connection_collapse(const CollapseParams& params, const cpu::Context& context) {
  return for_each_token(params, context, LANEWISE_FOR_ISA(context.isa, collapse_token));
}

Status hyper_connection_expand(const ExpandParams& params, const cpu::Context& context) {
  return for_each_token(params, context, LANEWISE_FOR_ISA(context.isa, expand_token));
}

}  // namespace lanewise
