// The gated activation between an expert's two matrices.
#pragma once

#include <cmath>

#include "arch/types.h"

namespace lanewise {

// h = g * sigmoid(alpha * g + cubic * g^3) * (u + up_offset), after g = min(g, limit) and u = clamp(u,
// -limit, limit). SwiGLU has alpha 1 and up_offset 0; gpt-oss has up_offset 1; only GELU has a cubic term.
struct Activation {
  float alpha, up_offset;
  float limit;       // Infinity for none.
  bool interleaved;  // Weight rows alternate gate and up. Otherwise all the gates come first.
  float cubic = 0.0f;

  struct Slopes {
    float gate, up;
  };

  LANEWISE_INLINE float operator()(float gate, float up) const {
    const float g = clamp_gate(gate);
    return g * sigmoid(secant(g) * g) * (clamp_up(up) + up_offset);
  }

  LANEWISE_INLINE Slopes slopes(float gate, float up) const {
    const float g = clamp_gate(gate), s = sigmoid(secant(g) * g);
    const float slope = s + s * (1.0f - s) * g * (alpha + 3.0f * cubic * g * g);
    return {gate > limit ? 0.0f : slope * (clamp_up(up) + up_offset), fabsf(up) > limit ? 0.0f : g * s};
  }

 private:
  // The sigmoid's argument over g. The test keeps an infinite g from meeting a factor of 0.
  LANEWISE_INLINE float secant(float g) const { return cubic == 0.0f ? alpha : alpha + cubic * g * g; }
  // Comparisons, because fmin and fmax would swallow a NaN.
  LANEWISE_INLINE float clamp_gate(float g) const { return g > limit ? limit : g; }
  LANEWISE_INLINE float clamp_up(float u) const { return u < -limit ? -limit : clamp_gate(u); }
  LANEWISE_INLINE static float sigmoid(float z) {
#if defined(__CUDA_ARCH__)
    return __fdividef(1.0f, 1.0f + __expf(-z));  // IEEE division branches, which serializes an epilogue.
#else
    return 1.0f / (1.0f + expf(-z));
#endif
  }
};

LANEWISE_INLINE Activation swiglu() { return {1.0f, 0.0f, __builtin_huge_valf(), false}; }

// GELU's tanh form, since (1 + tanh(z)) / 2 = sigmoid(2 z).
LANEWISE_INLINE Activation gelu_tanh() {
  constexpr float kAlpha = 1.5957691216f;  // 2 sqrt(2 / pi)
  return {kAlpha, 0.0f, __builtin_huge_valf(), false, 0.044715f * kAlpha};
}

}  // namespace lanewise
