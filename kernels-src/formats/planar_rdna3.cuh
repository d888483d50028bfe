// Turns the planar formats' codes into floats, on RDNA3. planar_nvidia.cuh describes the first two.
#pragma once

#include "formats/e2m1_rdna3.cuh"

namespace lanewise::gpu {

template <class Codes>
LANEWISE_DEVICE void look_up_nibbles(uint32_t nibbles, uint32_t& first, uint32_t& second) {
  const auto four = [](uint32_t codes) {
    const auto in = [&](uint64_t table) {
      return pick_bytes(static_cast<uint32_t>(table), table >> 32, codes & 0x07070707u);
    };
    return pick_bytes(in(Codes::kFirstEight), in(Codes::kLastEight),
                      (codes >> 1 & 0x04040404u) | 0x03020100u);
  };
  const uint32_t low = four(nibbles), high = four(nibbles >> 4);
  first = Codes::kIsInterleaved ? pick_bytes(low, high, 0x05010400u) : low;
  second = Codes::kIsInterleaved ? pick_bytes(low, high, 0x07030602u) : high;
}

// Left to itself, LLVM subtracts in integers, or extracts each field from its plane, at twice the cost.
LANEWISE_DEVICE float byte_minus(uint32_t bytes, int i, float zero) {
  float value;
  switch (i) {
    case 0: asm("v_cvt_f32_ubyte0 %0, %1" : "=v"(value) : "v"(bytes)); break;
    case 1: asm("v_cvt_f32_ubyte1 %0, %1" : "=v"(value) : "v"(bytes)); break;
    case 2: asm("v_cvt_f32_ubyte2 %0, %1" : "=v"(value) : "v"(bytes)); break;
    default: asm("v_cvt_f32_ubyte3 %0, %1" : "=v"(value) : "v"(bytes));
  }
  return value - zero;
}

// Bytes 2i and 2i + 1, each minus kZero, exactly.
template <class T, int kZero>
LANEWISE_DEVICE uint32_t byte_pair_minus(uint32_t bytes, int i) {
  if constexpr (kIsBF16<T>) {
    return pack_exact<T>(byte_minus(bytes, 2 * i, kZero), byte_minus(bytes, 2 * i + 1, kZero));
  } else {
    const uint32_t pair = pick_bytes(bytes, 0x64006400u, i ? 0x05030502u : 0x05010500u);
    return bit_cast<uint32_t>(bit_cast<Vector<_Float16, 2>>(pair) - static_cast<_Float16>(1024 + kZero));
  }
}

}  // namespace lanewise::gpu
