// Turns the planar formats' codes into floats, on NVIDIA. planar_rdna3.cuh defines the same names.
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

// Byte i of `bytes`, minus a whole number. In the mantissa of 2^23 a byte needs no conversion, which is slow.
LANEWISE_DEVICE float byte_minus(uint32_t bytes, int i, float zero) {
  return bit_cast<float>(__byte_perm(bytes, 0x4B000000u, 0x7650 + i)) - (0x1p23f + zero);
}

// Bytes 2i and 2i + 1, each minus kZero, exactly. They go in the mantissa of 1024 in f16, or of 128 in bf16.
template <class T, int kZero>
LANEWISE_DEVICE uint32_t byte_pair_minus(uint32_t bytes, int i) {
  constexpr uint32_t kOrigin = kIsBF16<T> ? 0x43004300u : 0x64006400u, kSigns = 0x80008000u;
  constexpr uint32_t kOnes = kIsBF16<T> ? 0x3F803F80u : 0x3C003C00u;
  const uint32_t pair = __byte_perm(bytes, kOrigin, i ? 0x5352 : 0x5150);
  if constexpr (kIsBF16<T> && kZero == 128) {
    // bf16 has room for only seven bits. The eighth chooses between subtracting 256 and 128.
    return multiply_add_pairs<T>(pair & 0xFF7FFF7Fu, kOnes,
                                 select_bits<0x00800080u>(~pair, kOrigin | kSigns));
  } else {
    return multiply_add_pairs<T>(pair, kOnes, kOrigin | kSigns | kZero * 0x00010001u);
  }
}

}  // namespace lanewise::gpu
