// Converts a 16-byte vector of bf16 or f16 to and from eight f32 values.
#pragma once

#include "arch/gpu.cuh"

namespace lanewise::gpu {

using F32x8 = AlignedArray<float, kVectorElements>;

template <class T>
LANEWISE_DEVICE F32x8 widened(const Vector16& vector) {
  F32x8 wide;
  LANEWISE_UNROLL
  for (int i = 0; i < 4; ++i) {
    const float2 pair = unpack<T>(vector.word[i]);
    wide.values[2 * i] = pair.x;
    wide.values[2 * i + 1] = pair.y;
  }
  return wide;
}

template <class T, class Change>
LANEWISE_DEVICE Vector16 narrowed(const F32x8& wide, Change change) {
  Vector16 vector;
  LANEWISE_UNROLL
  for (int i = 0; i < 4; ++i)
    vector.word[i] = pack<T>(change(wide.values[2 * i]), change(wide.values[2 * i + 1]));
  return vector;
}

template <class T>
LANEWISE_DEVICE Vector16 narrowed(const F32x8& wide) {
  return narrowed<T>(wide, [](float value) { return value; });
}

template <class T>
LANEWISE_DEVICE void store_narrowed(uint16_t* to, const F32x8& wide) {
  *reinterpret_cast<Vector16*>(to) = narrowed<T>(wide);
}

LANEWISE_DEVICE void add_scaled(F32x8& sums, float factor, const F32x8& terms) {
  LANEWISE_UNROLL
  for (int i = 0; i < kVectorElements; ++i) sums.values[i] = fmaf(factor, terms.values[i], sums.values[i]);
}

LANEWISE_DEVICE float dot(const F32x8& a, const F32x8& b) {
  float sum = 0.0f;
  LANEWISE_UNROLL
  for (int i = 0; i < kVectorElements; ++i) sum = fmaf(a.values[i], b.values[i], sum);
  return sum;
}

LANEWISE_DEVICE float sum_of_squares(const F32x8& x) { return dot(x, x); }

// x * scale * (weights + offset), as an RMS norm ends.
LANEWISE_DEVICE F32x8 scaled(F32x8 x, float scale, const F32x8& weights, float offset) {
  LANEWISE_UNROLL
  for (int i = 0; i < kVectorElements; ++i) x.values[i] = x.values[i] * scale * (weights.values[i] + offset);
  return x;
}

// (a, b) becomes (a cos_a - b sin_a, b cos_b + a sin_b).
LANEWISE_DEVICE void rotate(F32x8& a, F32x8& b, const F32x8& cos_a, const F32x8& sin_a, const F32x8& cos_b,
                            const F32x8& sin_b) {
  LANEWISE_UNROLL
  for (int i = 0; i < kVectorElements; ++i) {
    const float low = a.values[i] * cos_a.values[i] - b.values[i] * sin_a.values[i];
    b.values[i] = b.values[i] * cos_b.values[i] + a.values[i] * sin_b.values[i];
    a.values[i] = low;
  }
}

}  // namespace lanewise::gpu
