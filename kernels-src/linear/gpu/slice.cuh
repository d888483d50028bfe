// A slice is the weights that a warp of the GEMV kernel holds in registers: 16 of N by 256 of K. Each
// vendor's SliceProduct multiplies it by up to 8 input rows.
#pragma once

#include "formats/gpu.cuh"

namespace lanewise::gpu {

inline constexpr int kSliceRows = 16, kSliceK = 256, kSliceInputs = 8;

// kLanesAlongK neighbouring lanes read neighbouring vectors of one row.
template <class Format, int kLanesAlongK>
struct WeightSlice {
  static constexpr int kRows = kSliceRows * kLanesAlongK / kLanes;
  static constexpr int kVectors = kSliceK / kVectorWeights<Format> / kLanesAlongK;
  static constexpr int kVectorStep = kLanesAlongK;

  Vector16 vectors[kRows][kVectors];
  uint32_t scales[kRows * kVectors];  // Of each vector's block, if the format is packed.

  LANEWISE_DEVICE static int row(int r) { return lane_id() / kLanesAlongK * kRows + r; }
  LANEWISE_DEVICE static int vector(int p) { return lane_id() % kLanesAlongK + p * kLanesAlongK; }

  // Which of the slice's vectors of inputs the lane's i-th eight weights of a row multiply.
  LANEWISE_DEVICE static int input_vector(int i) {
    return vector(i / kPacking<Format>) * kPacking<Format> + i % kPacking<Format>;
  }
};

}  // namespace lanewise::gpu
