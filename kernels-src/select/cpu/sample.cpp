// Sampling on the CPU. A thread takes a whole row, so the thread count changes no token.
#include <cfloat>
#include <functional>

#include "arch/cpu/rows.h"
#include "arch/cpu/tasks.h"
#include "select/sample.h"

#define LANEWISE_SIMD_SOURCE "select/cpu/sample_simd.h"
#include "arch/cpu/for_each_isa.h"

namespace lanewise {
namespace {

// A row as sample_row wants it.
struct ThreadRow {
  const SampleParams& params;
  cpu::Isa isa;
  Floats logits;
  const float* noise;
  float max;
  float* list;

  float logit(int column) const { return cpu::value_at(logits, column); }
  float kth_logit(int k) const { return LANEWISE_FOR_ISA(isa, kth_logit)(logits, params.columns, k, list); }
  sampling::Draw draw(sampling::Prefix prefix) const {
    return LANEWISE_FOR_ISA(isa, draw)(params, logits, noise, max, prefix);
  }
  float mass(sampling::Prefix prefix) const {
    return LANEWISE_FOR_ISA(isa, draw)(params, logits, nullptr, max, prefix).mass;
  }
};

}  // namespace

Status sample(const SampleParams& params, const cpu::Context& context) {
  const int64_t list_size = int64_t{2} * params.top_k + cpu::kMaxLanes;
  float* lists = context.scratch.allocate<float>(lesser(params.rows, context.threads) * list_size);
  cpu::for_each_task(context, params.rows, [&](int64_t index, int64_t worker) {
    const Floats logits = params.row_logits(index);
    int token = LANEWISE_FOR_ISA(context.isa, argmax)(logits, params.columns);
    if (params.noise) {
      const float* noise = params.noise + index * params.columns;
      const float max = cpu::value_at(logits, token);
      const ThreadRow row{params, context.isa, logits, noise, max, lists + worker * list_size};
      token = sampling::sample_row(params, row, max);
    }
    params.tokens[index] = token;
  });
  return {};
}

}  // namespace lanewise
