// The register files' shape, and how registers are numbered.
#pragma once

#include <array>
#include <span>
#include <string>

#include "fault.h"
#include "numbers.h"

namespace rdna3 {

inline constexpr int kLanes = 32;
inline constexpr u32 kAllLanes = ~u32{0};

// One vector register.
struct alignas(64) Lanes : std::array<u32, kLanes> {};

inline constexpr int kVectorRegisters = 256;
inline constexpr int kScalarRegisters = 128;
// The named scalar registers, by their encodings.
inline constexpr int kVcc = 106, kNull = 124, kM0 = 125, kExec = 126;

// What fresh registers and memory hold: a NaN as f32, f16 or bf16, and far out of range as an index.
inline constexpr u32 kPoison = 0x7fed7fed;

inline void poison(std::span<u8> bytes) {
  for (size_t i = 0; i < bytes.size(); ++i) bytes[i] = u8(kPoison >> 8 * (i % 2));
}

inline bool has_lane(u32 mask, int lane) { return mask >> lane & 1; }

template <class Body>
void for_each_lane(u32 mask, Body body) {
  for (; mask != 0; mask &= mask - 1) body(std::countr_zero(mask));
}

inline void write_lanes(Lanes& target, const Lanes& __restrict values, u32 mask) {
  for (int lane = 0; lane < kLanes; ++lane) {
    target[lane] ^=
        (target[lane] ^ values[lane]) & -u32{has_lane(mask, lane)};  // As a select, it stays scalar.
  }
}

class RegisterSet {
 public:
  void add(bool vector, int first, int count = 1) {
    const int start = vector ? kScalarRegisters + first : first;
    for (int bit = start; bit < start + count; ++bit) words_[bit / 64] |= u64{1} << bit % 64;
  }

  RegisterSet& operator|=(const RegisterSet& other) {
    for (size_t i = 0; i < words_.size(); ++i) words_[i] |= other.words_[i];
    return *this;
  }

  bool empty() const { return !meets(*this); }

  bool meets(const RegisterSet& other) const {
    u64 common = 0;
    for (size_t i = 0; i < words_.size(); ++i) common |= words_[i] & other.words_[i];
    return common != 0;
  }

  // The name of one register that both sets hold, given that they meet.
  std::string name_common(const RegisterSet& other) const {
    size_t i = 0;
    while ((words_[i] & other.words_[i]) == 0) ++i;
    const int bit = int(64 * i) + std::countr_zero(words_[i] & other.words_[i]);
    return bit < kScalarRegisters ? format("s%d", bit) : format("v%d", bit - kScalarRegisters);
  }

 private:
  std::array<u64, (kScalarRegisters + kVectorRegisters) / 64> words_{};
};

}  // namespace rdna3
