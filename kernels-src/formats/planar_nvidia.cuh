// Turns the planar formats' codes into floats, on NVIDIA.
#pragma once

#include "formats/e2m1_nvidia.cuh"

namespace lanewise::gpu {

// Looks up a word's eight nibbles. The results are in order if Codes::kIsInterleaved. Otherwise `first` has
// the low nibbles' and `second` the high.
template <class Codes>
LANEWISE_DEVICE void look_up_nibbles(uint32_t nibbles, uint32_t& first, uint32_t& second) {
  const auto four = [](uint32_t within, uint32_t which) {
    const auto in = [&](uint64_t table) {
      return __byte_perm(static_cast<uint32_t>(table), table >> 32, within);
    };
    return __byte_perm(in(Codes::kFirstEight), in(Codes::kLastEight), which);
  };
  const uint32_t within = nibbles & 0x77777777u, which = select_bits<0x44444444u>(nibbles >> 1, 0x32103210u);
  const uint32_t low = four(within, which), high = four(within >> 16, which >> 16);
  first = Codes::kIsInterleaved ? low : __byte_perm(low, high, 0x6420);
  second = Codes::kIsInterleaved ? high : __byte_perm(low, high, 0x7531);
}

// Byte i of `bytes`, minus a whole number. Putting it in the mantissa of 2^23 avoids a slow conversion.
LANEWISE_DEVICE float byte_minus(uint32_t bytes, int i, float zero) {
  const float origin = 0x1p23f + zero;  // Not a constant, which would push the selector into a register.
  return bit_cast<float>(__byte_perm(bytes, bit_cast<uint32_t>(origin), 0x7650 + i)) - origin;
}

}  // namespace lanewise::gpu
