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

template <class T, class Change>
LANEWISE_DEVICE Piece narrowed(const Values& wide, Change change) {
  Piece piece;
  LANEWISE_UNROLL
  for (int i = 0; i < 4; ++i)
    piece.word[i] = pack<T>(change(wide.values[2 * i]), change(wide.values[2 * i + 1]));
  return piece;
}

template <class T>
LANEWISE_DEVICE Piece narrowed(const Values& wide) {
  return narrowed<T>(wide, [](float value) { return value; });
}

template <class T>
LANEWISE_DEVICE void store_narrowed(uint16_t* to, const Values& wide) {
  *reinterpret_cast<Piece*>(to) = narrowed<T>(wide);
}

LANEWISE_DEVICE void add_scaled(Values& sums, float factor, const Values& terms) {
  LANEWISE_UNROLL
  for (int i = 0; i < kPieceElements; ++i) sums.values[i] = fmaf(factor, terms.values[i], sums.values[i]);
}

}  // namespace lanewise::gpu
