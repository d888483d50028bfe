// Weights in the activations' dtype, which need no decoding. formats/gpu.cuh has the contract.
#pragma once

#include "formats/gpu.cuh"

namespace lanewise::gpu {

struct DenseSliceDecoder {
  LANEWISE_DEVICE static Vector16 arrange(Vector16 inputs) { return inputs; }

#if defined(__HIP__)
  LANEWISE_DEVICE static float decode(const Vector16 (&vectors)[4], uint32_t, Vector16 (&weights)[4]) {
    LANEWISE_UNROLL
    for (int i = 0; i < 4; ++i) weights[i] = vectors[i];
    return 1.0f;
  }
#else
  template <class Slice, class Rescale, class Use>
  LANEWISE_DEVICE static void decode(const Slice& slice, Rescale, Use use) {
    use([&](int row, int i) { return slice.vectors[row][i]; });
  }
#endif
};

struct Dense {
  static constexpr int kBits = 16;

  template <class T>
  using SliceDecoder = DenseSliceDecoder;
  using InputOrder = NaturalOrder;
};

}  // namespace lanewise::gpu
