// Each vendor's Int4Product multiplies one Q4_0 block by one block of int4 activations, in integers.
#pragma once

#if defined(__HIP__)
#include "formats/q4_0/rdna3.cuh"
#else
#include "formats/q4_0/nvidia.cuh"
#endif
