#pragma once

#include "linear/gpu/pipeline.cuh"
#include "moe/params.h"

namespace lanewise::moe {

// `experts`, plus a residual. If the rows come sorted, no expert may have more than the GEMV kernel's 8.
Status run_experts(const ExpertsParams& params, Residual residual, linear_gpu::SortedRows sorted,
                   const gpu::Context& context);

// Stops before the weighted sum, and writes f32 [tokens, top_k, hidden].
Status run_experts_apart(const ExpertsParams& params, linear_gpu::SortedRows sorted, float* rows,
                         const gpu::Context& context);

}  // namespace lanewise::moe
