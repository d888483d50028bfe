// The maths of the online softmax, on vectors.
#include "arch/cpu/exp_simd.h"

// Turns q . k into a score.
struct Scorer {
  float scale, softcap;

  LANEWISE_INLINE F32 operator()(F32 product) const {
    const F32 score = product * scale;
    return softcap == 0 ? score : softcap * hyperbolic_tangent(score / softcap);
  }

  // The slope of the softcap where it gave `score`.
  LANEWISE_INLINE F32 cap_slope(F32 score) const {
    if (softcap == 0) return splat(1.0f);
    const F32 ratio = score / softcap;
    return 1.0f - ratio * ratio;
  }
};

LANEWISE_INLINE F32 masked(F32 score, F32 bias, I32 is_seen) {
  return is_seen ? rounded(score) + bias : splat(-INFINITY);
}

// What to subtract from scores. A row that has seen no key must not compute -inf - -inf.
LANEWISE_INLINE F32 shift_for(F32 max) { return max == -INFINITY ? F32{} : max; }
