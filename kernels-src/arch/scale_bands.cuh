// Brings MXFP4 scales into the range of the type that the weights are decoded to.
//
// bf16 has the scales' own range. f16 does not, so its exponents are cut into five bands of 27, within each
// of which a shifted weight is a normal f16. Real weights lie in the home band, and take one pass. A warp
// that meets any other scale takes a pass for each band, with the other bands' weights zeroed and its sums
// shifted to match. Below the lowest band no product can reach an f16 result; above the highest, any
// product but zero overflows it.
#pragma once

#include "arch/base.cuh"
#include "quant/mxfp4.h"

namespace lanewise::gpu {

LANEWISE_DEVICE bool any_lane(bool condition);

template <class T>
struct ScaleBands {
  // Multiplies the finished sums.
  static constexpr float kUnit = kIsBF16<T> ? 1.0f : 0x1p-10f;

  // Calls multiply(factors) once a pass, and rescale(factor) when the sums must change their unit.
  template <int kCount, class Rescale, class Multiply>
  LANEWISE_DEVICE static void for_each(const uint32_t (&scales)[kCount], Rescale rescale, Multiply multiply) {
    float factors[kCount];
    if constexpr (kIsBF16<T>) {
      LANEWISE_UNROLL
      for (int i = 0; i < kCount; ++i) factors[i] = mxfp4::scale_value(scales[i]);
      multiply(factors);
    } else {
      bool away = false;
      LANEWISE_UNROLL
      for (int i = 0; i < kCount; ++i) away |= scales[i] >= kLowest && scales[i] - kHome >= kWidth;
      const int reach = any_lane(away) ? kReach : 0;
      LANEWISE_NO_UNROLL
      for (int band = -reach; band <= reach; ++band) {
        if (reach != 0) rescale(band == -kReach ? 0x1p54f : 0x1p-27f);
        LANEWISE_UNROLL
        for (int i = 0; i < kCount; ++i) factors[i] = factor_in(band, scales[i]);
        multiply(factors);
      }
      if (reach != 0) rescale(0x1p54f);
    }
  }

 private:
  static constexpr int kReach = 2;
  static constexpr uint32_t kWidth = 27;
  static constexpr uint32_t kHome = 127 - 23;  // The home band is 2^-23 to 2^3, decoded as 2^-13 to 2^13.
  static constexpr uint32_t kLowest = kHome - kReach * kWidth, kHighest = kHome + (kReach + 1) * kWidth - 1;

  LANEWISE_DEVICE static float factor_in(int band, uint32_t scale) {
    if (scale == mxfp4::kNanScale) return mxfp4::scale_value(scale);
    const uint32_t step = lesser(scale, kHighest) - (kHome + band * kWidth);
    return step < kWidth ? bit_cast<float>((127 - 13 + step) << 23) : 0.0f;
  }
};

}  // namespace lanewise::gpu
