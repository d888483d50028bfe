// The MXFP4 decoders of the GEMM kernel. Each vendor defines the same names.
//
// Mxfp4KMajorDecoder and Mxfp4NMajorDecoder turn a warp's 32 output rows of a stage into A fragments, 32 of K
// at a time: decode(use) calls use(fragments, k), where fragments[i][j] starts at k + 16 i and at row 16 j.
//
// Before that, each lane loads kScales scale bytes. Its scale i belongs to stored row scale_row(i) and, if
// K-major, to block scale_block(i). The constructor takes both the bytes and their factors from ScaleBands.
//
// Mxfp4InputOrder is the order along K in which the K-major decoder yields weights.
#pragma once

#include "formats/mxfp4/scale_bands.cuh"

#if defined(__HIP__)
#include "formats/mxfp4/rdna3.cuh"
#else
#include "formats/mxfp4/nvidia.cuh"
#endif
