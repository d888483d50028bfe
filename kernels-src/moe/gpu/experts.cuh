#pragma once

#include "linear/gpu/pipeline.cuh"
#include "moe/params.h"

namespace lanewise::moe {

// `experts`, plus a residual. If the rows come sorted, no expert may have more than the GEMV kernel's 8.
Status run_experts(const ExpertsParams& params, Residual residual, linear_gpu::SortedRows sorted,
                   const gpu::Context& context);

}  // namespace lanewise::moe
