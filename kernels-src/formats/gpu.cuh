// On a GPU, dense weights and MXFP4 are each a type, which formats/NAME/gpu.cuh defines. (The planar formats
// share theirs, in planar.cuh.) Both have:
//
//   kBits            The width of one stored weight. Kernels load weights in 16-byte vectors.
//   SliceDecoder<T>  The GEMV kernel's decoder, as linear/gpu/slice_{nvidia,rdna3}.cuh describe it.
//   InputOrder       The order along K in which the GEMM kernel needs its inputs, for K-major weights.
//                    source(i) says which input goes to place i.
//
// MXFP4 stores codes, in blocks that share a scale. It also has:
//
//   kBlockSize       The weights in a block, which fill whole vectors.
//   kScaleBytes      The size of a block's scale. Scales are stored apart from the codes.
//   load_scale(at)   Loads one into a word, which only the format's own code looks into.
//   ScaleBands<T>    Turns those words into factors within T's range, as mxfp4/scale_bands.cuh does.
//   KMajorDecoder<T, kTileK, kFeedsWgmma> and NMajorDecoder<T, kTileK>
//                    The GEMM kernel's decoders, for codes that run along K and along N.
//
// Those two turn a warp's 32 output rows of a stage into A fragments, 32 of K at a time: decode(use) calls
// use(fragments, k), where fragments[i][j] starts at k + 16 i and at row 16 j. If N-major, code_of(j, row)
// says which of the outputs a fragment's row holds.
//
// Before that, each lane loads kScales scales. Its scale i belongs to stored row scale_row(i) and, if
// K-major, to block scale_block(i). The constructor takes both the scales and their factors.
#pragma once

#include "arch/gpu.cuh"

namespace lanewise::gpu {

template <class Format>
inline constexpr bool kIsPacked = Format::kBits < 16;

template <class Format>
inline constexpr int kVectorWeights = 8 * kVectorBytes / Format::kBits;

// How many vectors of inputs one vector of weights multiplies.
template <class Format>
inline constexpr int kPacking = kVectorWeights<Format> / kVectorElements;

template <class Format>
inline constexpr bool kIsPlanar = false;

// The InputOrder that leaves inputs as they are.
struct NaturalOrder {
  LANEWISE_DEVICE static int source(int place) { return place; }
};

}  // namespace lanewise::gpu
