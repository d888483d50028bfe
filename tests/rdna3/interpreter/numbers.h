// The number types that instructions work on, and their bits.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

namespace rdna3 {

using u8 = uint8_t;
using i8 = int8_t;
using u16 = uint16_t;
using i16 = int16_t;
using u32 = uint32_t;
using i32 = int32_t;
using u64 = uint64_t;
using i64 = int64_t;
using f16 = _Float16;
using f32 = float;

struct bf16 {
  u16 bits;
  explicit operator f32() const { return std::bit_cast<f32>(u32{bits} << 16); }
};

// Two 16-bit values in one register.
template <class T>
struct Pair {
  using Half = T;
  T low, high;
};

template <class T>
concept Packed = requires { typename T::Half; };

// A result with a carry or a condition beside it.
template <class T>
struct Flagged {
  T value;
  bool flag;
};

inline Flagged<u32> with_carry(u64 wide) { return {u32(wide), wide >> 32 != 0}; }

// The low bits of a register, as a T.
template <class T>
T from_bits(u64 bits) {
  if constexpr (std::is_same_v<T, bool>) {
    return bits & 1;
  } else if constexpr (Packed<T>) {
    return {from_bits<typename T::Half>(bits), from_bits<typename T::Half>(u32(bits) >> 16)};
  } else if constexpr (sizeof(T) == 2) {
    return std::bit_cast<T>(u16(bits));
  } else if constexpr (sizeof(T) == 4) {
    return std::bit_cast<T>(u32(bits));
  } else {
    return std::bit_cast<T>(bits);
  }
}

template <class T>
auto to_bits(T value) {
  if constexpr (Packed<T>) {
    return to_bits(value.low) | to_bits(value.high) << 16;
  } else if constexpr (sizeof(T) == 2) {
    return u32{std::bit_cast<u16>(value)};
  } else if constexpr (sizeof(T) == 4) {
    return std::bit_cast<u32>(value);
  } else {
    return std::bit_cast<u64>(value);
  }
}

template <class T>
T read_unaligned(const void* address) {
  T value;
  std::memcpy(&value, address, sizeof(T));
  return value;
}

template <class To, class From>
To saturate(From value) {
  using Limits = std::numeric_limits<To>;
  if (value != value) return 0;
  if (value <= From(Limits::min())) return Limits::min();
  return value >= From(Limits::max()) ? Limits::max() : To(value);
}

// Bits [offset, offset + width) of `value`, extended as its type says.
template <class T>
T bit_field(T value, u32 offset, u32 width) {
  constexpr u32 kBits = 8 * sizeof(T);
  const T shifted = value >> (offset % kBits);
  if (width == 0) return 0;
  if (width >= kBits) return shifted;
  return T(std::make_unsigned_t<T>(shifted) << (kBits - width)) >> (kBits - width);
}

template <class T>
i32 leading_zeros(T value) {
  return value == 0 ? -1 : std::countl_zero(value);
}

template <class T>
i32 trailing_zeros(T value) {
  return value == 0 ? -1 : std::countr_zero(value);
}

inline i32 leading_sign_bits(i32 value) { return leading_zeros(u32(value < 0 ? ~value : value)); }

inline f32 flush_subnormal(f32 value) {
  return std::abs(value) < std::numeric_limits<f32>::min() ? std::copysign(0.0f, value) : value;
}

// Rounds once. The step through f32 rounds to odd, which cannot disturb a later, coarser rounding.
inline f16 round_to_f16(double exact) {
  const f32 nearest = f32(exact);
  const bool inexact = std::abs(exact - nearest) > 0;
  const bool rounded_away = std::abs(nearest) > std::abs(exact);
  return f16(from_bits<f32>((to_bits(nearest) - rounded_away) | inexact));
}

inline f16 truncate_to_f16(f32 value) {
  const f16 nearest = f16(value);
  return from_bits<f16>(to_bits(nearest) - (std::abs(f32(nearest)) > std::abs(value)));
}

inline f32 fused(f32 a, f32 b, f32 c) { return std::fma(a, b, c); }
inline f16 fused(f16 a, f16 b, f16 c) { return round_to_f16(double(f32(a)) * f32(b) + f32(c)); }

// Minimum and maximum in IEEE mode: a quiet NaN loses, a signalling one wins, and -0 is below +0.
template <bool kGreater, class T>
T extreme(T a, T b) {
  if constexpr (std::is_integral_v<T>) {
    return (a > b) == kGreater ? a : b;
  } else {
    constexpr u32 kQuiet = sizeof(T) == 4 ? 1 << 22 : 1 << 9;
    const u32 a_bits = to_bits(a), b_bits = to_bits(b);
    if (a != a && !(a_bits & kQuiet)) return from_bits<T>(a_bits | kQuiet);
    if (b != b) return b_bits & kQuiet ? a : from_bits<T>(b_bits | kQuiet);
    if (a == b) return from_bits<T>(kGreater ? a_bits & b_bits : a_bits | b_bits);
    return (kGreater ? a > b : a < b) ? a : b;
  }
}

template <class T>
T least(T a, T b) {
  return extreme<false>(a, b);
}

template <class T>
T most(T a, T b) {
  return extreme<true>(a, b);
}

}  // namespace rdna3
