// The Q4_0 decoders of the GEMM kernel. Each vendor defines the same names.
//
// load_q4_0 turns one block of a warp's 32 rows into A fragments, where fragments[i][j] starts at k = 16 i
// and at row 16 j. They hold the codes minus 8, exactly, and the caller scales each block's sums.
//
// Int4Product multiplies one block of weights by one block of int4 activations, in integers.
#pragma once

#if defined(__HIP__)
#include "formats/q4_0/rdna3.cuh"
#else
#include "formats/q4_0/nvidia.cuh"
#endif
