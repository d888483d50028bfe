// Sparse attention on the CPU.
#include "attention/sparse/cpu/task.h"

#include "arch/cpu/tasks.h"

#define LANEWISE_SIMD_SOURCE "attention/sparse/cpu/sparse_simd.h"
#include "arch/cpu/for_each_isa.h"

namespace lanewise {

Status sparse_attention(const SparseAttentionParams& params, const cpu::Context& context) {
  using cpu::SparseWorkspace;
  const auto attend_to_list = LANEWISE_FOR_ISA(context.isa, attend_to_list);
  const int64_t tokens = int64_t{params.batch} * params.queries;
  // Narrow register tiles occupy more threads when decoding. A head's result does not depend on the width.
  int width = LANEWISE_FOR_ISA(context.isa, kSparseTileWidth);
  const int lanes = LANEWISE_FOR_ISA(context.isa, kSparseLanes);
  while (width > lanes && tokens * ceil_div(params.heads, width) < context.threads) width /= 2;
  const int micropanels = ceil_div(params.heads, width);
  cpu::for_each_task_with<SparseWorkspace>(
      context, tokens * micropanels, [&](int64_t i, SparseWorkspace& workspace) {
        const int first = static_cast<int>(i % micropanels) * width;
        attend_to_list(params, {i / micropanels, first, lesser(width, params.heads - first)}, workspace);
      });
  return {};
}

}  // namespace lanewise
