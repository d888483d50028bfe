// The weights that a warp of the streaming kernel holds at once: 16 rows by 256 of K, straight from global
// memory. A vendor's SliceProduct multiplies them by up to 8 input rows, which stay in registers.
#pragma once

#include "arch/base.cuh"

namespace lanewise::gpu {

inline constexpr int kSliceRows = 16, kSliceDepth = 256, kSliceInputs = 8;

// kLanesAlongK neighbouring lanes read neighbouring pieces of one row.
template <bool kIsMxfp4, int kLanesAlongK>
struct WeightSlice {
  static constexpr int kPieceDepth = kIsMxfp4 ? 32 : kPieceElements;
  static constexpr int kRows = kSliceRows * kLanesAlongK / kLanes;
  static constexpr int kPieces = kSliceDepth / kPieceDepth / kLanesAlongK;
  static constexpr int kPieceStep = kLanesAlongK;

  Piece pieces[kRows][kPieces];
  uint32_t scales[kRows * kPieces];  // MXFP4 only: a piece is one block.

  LANEWISE_DEVICE static int row(int r) { return lane_id() / kLanesAlongK * kRows + r; }
  LANEWISE_DEVICE static int piece(int p) { return lane_id() % kLanesAlongK + p * kLanesAlongK; }
};

}  // namespace lanewise::gpu
