// A piece's eight values in f32.
#pragma once

#include "arch/gpu.cuh"

namespace lanewise::gpu {

using Values = Run<float, kPieceElements>;

template <class T>
LANEWISE_DEVICE Values widened(const Piece& piece) {
  Values wide;
  LANEWISE_UNROLL
  for (int i = 0; i < 4; ++i) {
    const float2 pair = unpack<T>(piece.word[i]);
    wide.values[2 * i] = pair.x;
    wide.values[2 * i + 1] = pair.y;
  }
  return wide;
}

template <class T>
LANEWISE_DEVICE Piece narrowed(const Values& wide) {
  Piece piece;
  LANEWISE_UNROLL
  for (int i = 0; i < 4; ++i) piece.word[i] = pack<T>(wide.values[2 * i], wide.values[2 * i + 1]);
  return piece;
}

LANEWISE_DEVICE void add_scaled(Values& sums, float factor, const Values& terms) {
  LANEWISE_UNROLL
  for (int i = 0; i < kPieceElements; ++i) sums.values[i] = fmaf(factor, terms.values[i], sums.values[i]);
}

}  // namespace lanewise::gpu
