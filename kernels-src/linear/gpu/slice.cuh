// A slice is the weights that a warp of the GEMV kernel holds in registers: 16 of N by 256 of K. Each
// vendor's SliceProduct multiplies it by up to 8 input rows.
#pragma once

#include "arch/base.cuh"

namespace lanewise::gpu {

inline constexpr int kSliceRows = 16, kSliceK = 256, kSliceInputs = 8;

// kLanesAlongK neighbouring lanes read neighbouring vectors of one row.
template <bool kIsMxfp4, int kLanesAlongK>
struct WeightSlice {
  static constexpr int kVectorK = kIsMxfp4 ? 32 : kVectorElements;
  static constexpr int kRows = kSliceRows * kLanesAlongK / kLanes;
  static constexpr int kVectors = kSliceK / kVectorK / kLanesAlongK;
  static constexpr int kVectorStep = kLanesAlongK;

  Vector16 vectors[kRows][kVectors];
  uint32_t scales[kRows * kVectors];  // MXFP4 only, where each vector is one block.

  LANEWISE_DEVICE static int row(int r) { return lane_id() / kLanesAlongK * kRows + r; }
  LANEWISE_DEVICE static int vector(int p) { return lane_id() % kLanesAlongK + p * kLanesAlongK; }
};

}  // namespace lanewise::gpu
