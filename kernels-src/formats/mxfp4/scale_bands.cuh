// Brings MXFP4 scales into the range of the type that the weights are decoded to.
//
// bf16 has the same range as the scales, and needs nothing. f16 does not, so the scale bytes are cut into
// five bands of 27. Within a band, every weight times one power of two is a normal f16.
//
// Trained weights lie in the middle band, the home band, and take one pass. A warp that meets any other scale
// takes one pass for each band, with the other bands' weights zeroed, and rescales its sums between passes.
// Below the lowest band no product can affect an f16 result. Above the highest, any product but zero
// overflows it.
#pragma once

#include "arch/gpu.cuh"
#include "formats/mxfp4/format.h"

namespace lanewise::gpu {

template <class T>
struct Mxfp4ScaleBands {
  // The caller multiplies its finished sums by this.
  static constexpr float kUnit = kIsBF16<T> ? 1.0f : 0x1p-10f;

  // Calls multiply(factors) for each pass, and rescale(factor) whenever the sums so far must be multiplied.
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
