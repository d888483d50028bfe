// MXFP4 weights, read in the checkpoint's own layout. formats/gpu.cuh has the contract.
#pragma once

#if defined(__HIP__)
#include "formats/mxfp4/rdna3.cuh"
#else
#include "formats/mxfp4/nvidia.cuh"
#endif

namespace lanewise::gpu {

struct Mxfp4 {
  static constexpr int kBits = 4, kBlockSize = mxfp4::kBlockSize, kScaleBytes = 1;

  LANEWISE_DEVICE static uint32_t load_scale(const uint8_t* at) { return load_byte(at); }

  template <class T>
  using ScaleBands = Mxfp4ScaleBands<T>;
  template <class T>
  using SliceDecoder = Mxfp4SliceDecoder<T>;
  template <class T, int kTileK, bool kFeedsWgmma>
  using KMajorDecoder = Mxfp4KMajorDecoder<T, kTileK, kFeedsWgmma>;
  template <class T, int kTileK>
  using NMajorDecoder = Mxfp4NMajorDecoder<T, kTileK>;
  using InputOrder = Mxfp4InputOrder;
};

}  // namespace lanewise::gpu
