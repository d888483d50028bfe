// A slice is the weights that a warp of the GEMV kernel holds in registers: 16 of N by 256 of K. Each
// vendor's SliceProduct multiplies it by up to 8 input rows.
#pragma once

#include "formats/planar.cuh"

namespace lanewise::gpu {

inline constexpr int kSliceRows = 16, kSliceK = 256, kSliceInputs = 8;

// kLanesAlongK neighbouring lanes read neighbouring vectors of one row. A vector has kWeights weights.
template <int kWeights, int kLanesAlongK>
struct SliceShape {
  static constexpr int kRows = kSliceRows * kLanesAlongK / kLanes;
  static constexpr int kVectors = kSliceK / kWeights / kLanesAlongK;
  static constexpr int kVectorStep = kLanesAlongK;

  LANEWISE_DEVICE static int row(int r) { return lane_id() / kLanesAlongK * kRows + r; }
  LANEWISE_DEVICE static int vector(int p) { return lane_id() % kLanesAlongK + p * kLanesAlongK; }

  // Which of the slice's vectors of inputs the lane's i-th eight weights of a row multiply.
  LANEWISE_DEVICE static int input_vector(int i) {
    constexpr int kPacking = kWeights / kVectorElements;
    return vector(i / kPacking) * kPacking + i % kPacking;
  }
};

template <class Format, int kLanesAlongK, class Shape = SliceShape<kVectorWeights<Format>, kLanesAlongK>>
struct WeightSlice : Shape {
  Vector16 vectors[Shape::kRows][Shape::kVectors];
  uint32_t scales[Shape::kRows * Shape::kVectors];  // Of each vector's block, if the format is packed.
};

// On RDNA3 a lane has one unit in each of four rows. So four lanes can read a narrow plane 128 bits at a
// time, a row each, and then transpose it.
template <int kWords>
inline constexpr bool kIsReadByQuads = kVendor == Vendor::kRdna3 && (kWords == 1 || kWords == 2);

// Here a unit takes the place of a vector.
template <int kLanesAlongK, class Shape = SliceShape<planar::kUnitWeights, kLanesAlongK>>
struct PlanarSlice : Shape {
  planar::Unit units[Shape::kRows][Shape::kVectors];
  int format, group_shift, indices[Shape::kVectors];

  // Without `opaque`, what each format derives from it would stay in registers.
  LANEWISE_DEVICE int group(int p) const { return opaque(indices[p]) >> group_shift; }
};

}  // namespace lanewise::gpu
