// The small floats that formats store, for every backend.
#pragma once

#include <cmath>

#include "arch/types.h"

namespace lanewise {

// Of the low 16 bits.
LANEWISE_INLINE float f16_value(uint32_t bits) {
#if defined(__CUDA_ARCH__)
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(static_cast<uint16_t>(bits)));
  return value;
#elif defined(__HIP_DEVICE_COMPILE__)
  return bit_cast<_Float16>(static_cast<uint16_t>(bits));
#else
  // Subnormals go through an integer: as f32 subnormals they would be slow, or flushed.
  const uint32_t magnitude = bits & 0x7FFF;
  const uint32_t wide = magnitude < 0x400 ? bit_cast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24f)
                                          : (magnitude << 13) + ((magnitude < 0x7C00 ? 112 : 224) << 23);
  return bit_cast<float>(wide | (bits & 0x8000) << 16);
#endif
}

// Rounds a finite magnitude, ties to even, to a float with these mantissa bits and exponent bias. It does not
// saturate.
template <int kMantissa, int kBias>
LANEWISE_INLINE uint32_t rounded_bits(float magnitude) {
  // Adding a float whose last bit is the result's last bit does the rounding.
  const uint32_t exponent = clamped<uint32_t>(bit_cast<uint32_t>(magnitude) >> 23, 128 - kBias, 200);
  const uint32_t carrier = (exponent + 23 - kMantissa) << 23;
  return ((exponent - (128 - kBias)) << kMantissa) +
         (bit_cast<uint32_t>(magnitude + bit_cast<float>(carrier)) - carrier);
}

// The nearest E2M1 code, ties to even. It saturates at 6.
LANEWISE_INLINE uint32_t e2m1_code(float value) {
  const float m = fabsf(value);
  const uint32_t magnitude =
      (m > 0.25f) + (m >= 0.75f) + (m > 1.25f) + (m >= 1.75f) + (m > 2.5f) + (m >= 3.5f) + (m > 5.0f);
  return magnitude | (bit_cast<uint32_t>(value) >> 28 & 8);
}

}  // namespace lanewise
