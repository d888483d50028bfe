// The weight formats that the GEMV and GEMM kernels are compiled for.
#pragma once

#include "formats/dense/gpu.cuh"
#include "formats/mxfp4/gpu.cuh"
#include "linear/params.h"

namespace lanewise::linear_gpu {

// Calls body with a value of the format's type. With no default case, a missing format draws a warning.
template <class Body>
auto with_format(WeightFormat format, Body body) {
  switch (format) {
    case WeightFormat::kDense: return body(gpu::Dense{});
    case WeightFormat::kMxfp4: return body(gpu::Mxfp4{});
  }
  __builtin_unreachable();
}

}  // namespace lanewise::linear_gpu
