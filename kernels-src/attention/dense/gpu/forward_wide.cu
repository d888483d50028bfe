// Attention forward on the GPU, for heads of over 256 channels.
#include "attention/dense/gpu/forward.cuh"
#include "attention/dense/gpu/wide_tile.cuh"

namespace lanewise::attention {

template <class T>
__global__ void LANEWISE_BLOCKS_OF(WideTiling::kThreads, WideTiling::kBlocks)
    attention_wide_tile(Problem problem, Partials partials) {
  const AttentionParams& params = problem.params;
  pdl_wait_and_trigger();
  const RowWork work(params, problem.grid, WideTiling::kRows, WideTiling::kKeys);
  if (work.owned == 0) return;
  copy_owned_rows<WideTiling::kThreads>(WideTiling::query_tile(), params.q, params.head_size, work);
  attend_wide_tile<T, /*kHasMasks=*/true>(problem, work, partials);
}

Status launch_wide_forward(const Problem& problem, const Plan& plan, Partials partials,
                           const Context& context) {
  return with_element_type(problem.params.dtype, [&](auto type) {
    return launch<attention_wide_tile<decltype(type)>>(context, plan.blocks, plan.shape.threads(),
                                                       plan.shape.shared_bytes(), problem, partials);
  });
}

}  // namespace lanewise::attention
