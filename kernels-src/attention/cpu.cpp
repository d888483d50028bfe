// Attention on the CPU.
#include "arch/cpu/tasks.h"
#include "attention/cpu_plan.h"

#define LANEWISE_SIMD_SOURCE "attention/forward_simd.h"
#include "arch/cpu/for_each_isa.h"

namespace lanewise {

Status attention_forward(const AttentionParams& params, const cpu::Context& context) {
  using cpu::AttentionWorkspace, cpu::PartialRows;
  const auto attend = LANEWISE_FOR_ISA(context.isa, attend);
  const auto finish_rows = LANEWISE_FOR_ISA(context.isa, finish_rows);

  const cpu::AttentionPlan plan(params);
  const int pitch = PartialRows::pitch_for(params.head_size);
  float* waiting = plan.merges.empty() ? nullptr : context.scratch.allocate<float>(plan.partial_rows * pitch);

  cpu::for_each_task_with<AttentionWorkspace>(
      context, plan.tasks.size(), [&](int64_t i, AttentionWorkspace& workspace) {
        const auto& [tile, keys, partial_row] = plan.tasks[i];
        const PartialRows partial{partial_row < 0 ? workspace.partial : waiting + partial_row * pitch,
                                  params.head_size};
        attend(tile, keys, workspace, partial);
        if (partial_row < 0) finish_rows(tile, partial, 1);
      });
  cpu::for_each_task(context, plan.merges.size(), [&](int64_t i, int64_t) {
    const auto& [tile, partial_row, parts] = plan.merges[i];
    finish_rows(tile, {waiting + partial_row * pitch, params.head_size}, parts);
  });
  return {};
}

}  // namespace lanewise
