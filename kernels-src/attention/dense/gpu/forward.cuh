// The forward kernels that have a file of their own.
#pragma once

#include "attention/choose.h"
#include "attention/common/gpu/epilogue.cuh"

namespace lanewise::attention {

Status launch_hopper_forward(const Problem& problem, const Plan& plan, Partials partials,
                             const gpu::Context& context);
Status launch_f32_forward(const Problem& problem, const Plan& plan, Partials partials,
                          const gpu::Context& context);
Status launch_wide_forward(const Problem& problem, const Plan& plan, Partials partials,
                           const gpu::Context& context);

}  // namespace lanewise::attention
