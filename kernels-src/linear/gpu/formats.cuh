// The weight formats that the GEMV and GEMM kernels are compiled for.
#pragma once

#include "formats/dense/gpu.cuh"
#include "formats/mxfp4/gpu.cuh"
#include "formats/planar.cuh"
#include "linear/params.h"

namespace lanewise::linear_gpu {

// Calls body with a value of the format's type. With no default case, a missing format draws a warning.
template <class Body>
auto with_format(WeightFormat format, Body body) {
  switch (format) {
    case WeightFormat::kDense: return body(gpu::Dense{});
    case WeightFormat::kMxfp4: return body(gpu::Mxfp4{});
    case WeightFormat::kPlanar: return body(gpu::AnyPlanar{});
  }
  __builtin_unreachable();
}

// The GEMV kernel is bound by memory only if it decodes with few instructions, so each kind of codes has its
// own.
template <class Body>
Status with_gemv_format(const Weights& weights, Body body) {
  return with_format(weights.format, [&](auto format) {
    if constexpr (std::is_same_v<decltype(format), gpu::AnyPlanar>) {
      Status status;
      planar::with_codes(weights.planar.format,
                         [&](auto codes) { status = body(gpu::Planar<decltype(codes)>{}); });
      return status;
    } else {
      return body(format);
    }
  });
}

template <class Format>
inline constexpr WeightFormat kWeightFormat = gpu::kIsPlanar<Format>   ? WeightFormat::kPlanar
                                              : gpu::kIsPacked<Format> ? WeightFormat::kMxfp4
                                                                       : WeightFormat::kDense;

}  // namespace lanewise::linear_gpu
