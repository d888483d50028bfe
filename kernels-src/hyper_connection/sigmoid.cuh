#pragma once

#include "arch/gpu.cuh"

namespace lanewise::hyper_connection {

LANEWISE_DEVICE float fast_exp(float x) { return gpu::fast_exp2(x * 1.4426950408889634f); }
LANEWISE_DEVICE float sigmoid(float x) { return gpu::fast_reciprocal(1.0f + fast_exp(-x)); }

}  // namespace lanewise::hyper_connection
