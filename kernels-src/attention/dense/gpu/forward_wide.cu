// Attention forward on the GPU, for heads of over 256 channels.
#include "attention/dense/gpu/forward.cuh"
#include "attention/dense/gpu/wide_tile.cuh"

namespace lanewise::attention {

template <class Kv>
__global__ void LANEWISE_BLOCKS_OF(WideTiling::kThreads, WideTiling::kBlocks)
    attention_wide_tile(Problem problem, Partials partials) {
  const AttentionParams& params = problem.params;
  pdl_wait_and_trigger();
  const RowWork work(params, problem.grid, WideTiling::kRows, WideTiling::kKeys);
  if (work.owned == 0) return;
  start_queries<Kv, WideTiling::kThreads>(WideTiling::query_tile(), params, work);
  attend_wide_tile<Kv, /*kHasMasks=*/true>(problem, work, partials);
}

Status launch_wide_forward(const Problem& problem, const Plan& plan, Partials partials,
                           const Context& context) {
  return with_kv_format(problem.params, [&](auto format) {
    return launch<attention_wide_tile<decltype(format)>>(context, plan.blocks, plan.shape.threads(),
                                                         plan.shape.shared_bytes(), problem, partials);
  });
}

}  // namespace lanewise::attention
