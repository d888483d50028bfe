// RMS norm and rotary embedding on the CPU.
#include "arch/cpu/rows.h"
#include "arch/cpu/tasks.h"
#include "tokenwise/params.h"

#define LANEWISE_SIMD_SOURCE "tokenwise/tokens_simd.h"
#include "arch/cpu/for_each_isa.h"

namespace lanewise {

Status rms_norm(const RmsNormParams& params, const cpu::Context& context) {
  const auto normalize = LANEWISE_FOR_ISA(context.isa, normalize_rows);
  context.parallel_for(params.rows, cpu::grain_for(params.width),
                       [&](int64_t begin, int64_t end) { normalize(params, begin, end); });
  return {};
}

Status rotary(const RotaryParams& params, const cpu::Context& context) {
  const auto rotate = LANEWISE_FOR_ISA(context.isa, rotate_tokens);
  context.parallel_for(int64_t{params.batch} * params.tokens,
                       cpu::grain_for((params.q.heads + params.k.heads) * params.head_size),
                       [&](int64_t begin, int64_t end) { rotate(params, begin, end); });
  return {};
}

}  // namespace lanewise
