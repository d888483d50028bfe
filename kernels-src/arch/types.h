// The types and small functions that every family and backend shares.
#pragma once

#include <cstddef>
#include <cstdint>

#if defined(__CUDACC__) || defined(__HIP__)
#define LANEWISE_INLINE __attribute__((host)) __attribute__((device)) inline __attribute__((always_inline))
#else
#define LANEWISE_INLINE inline __attribute__((always_inline))
#endif

namespace lanewise {

inline constexpr float kLog2E = 1.4426950408889634f;

enum class DType : int32_t { kF32, kBF16, kF16 };

LANEWISE_INLINE constexpr int size_of(DType dtype) { return dtype == DType::kF32 ? 4 : 2; }

// Floats whose type is a run-time choice: sinks, biases, routing weights. Null data means absent.
struct Floats {
  const void* data = nullptr;
  DType dtype = DType::kF32;

  LANEWISE_INLINE const void* address(int64_t i) const {
    return static_cast<const char*>(data) + i * size_of(dtype);
  }
};

// Contiguous int32 or int64 values. Null data means absent. They may hold anything, so kernels bound them.
struct Indices {
  const void* data = nullptr;
  bool is_int64 = false;

  LANEWISE_INLINE int64_t operator[](int64_t i) const {
    return is_int64 ? static_cast<const int64_t*>(data)[i] : static_cast<const int32_t*>(data)[i];
  }
  LANEWISE_INLINE const void* address(int64_t i) const {
    return static_cast<const char*>(data) + i * (is_int64 ? 8 : 4);
  }
};

struct [[nodiscard]] Status {
  const char* error = nullptr;  // Static text; null on success.

  bool ok() const { return error == nullptr; }
};

#define LANEWISE_TRY(call)                                                     \
  do {                                                                         \
    if (const ::lanewise::Status status = (call); !status.ok()) return status; \
  } while (false)

template <class A, class B>
LANEWISE_INLINE constexpr auto ceil_div(A a, B b) {
  return (a + b - 1) / b;
}

template <class A, class B>
LANEWISE_INLINE constexpr auto round_up(A a, B b) {
  return ceil_div(a, b) * b;
}

// min, max and clamp. The standard ones are host-only, and take references, which a constexpr constant cannot
// give in device code.
template <class T>
LANEWISE_INLINE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
LANEWISE_INLINE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

template <class T>
LANEWISE_INLINE constexpr T clamped(T value, T low, T high) {
  return lesser(greater(value, low), high);
}

// Returns index % radix, and leaves index / radix in `index`. Repeated, it unflattens a block index.
LANEWISE_INLINE int take_digit(uint32_t& index, uint32_t radix) {
  const uint32_t digit = index % radix;
  index /= radix;
  return digit;
}

template <class To, class From>
LANEWISE_INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof(To));
  return to;
}

// A float's bits without the sign. As integers they order magnitudes, with infinity and NaN on top.
LANEWISE_INLINE uint32_t magnitude_bits(float value) { return bit_cast<uint32_t>(value) & 0x7FFFFFFFu; }

}  // namespace lanewise
