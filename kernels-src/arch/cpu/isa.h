// Picks, at run time, among the copies of a kernel that for_each_isa.h compiles.
#pragma once

#include "arch/context.h"

#if defined(__x86_64__)
#define LANEWISE_FOR_ISA(isa, function)                                       \
  ((isa) == ::lanewise::cpu::Isa::kAvx512 ? ::lanewise::cpu::avx512::function \
   : (isa) == ::lanewise::cpu::Isa::kAvx2 ? ::lanewise::cpu::avx2::function   \
                                          : ::lanewise::cpu::scalar::function)
#elif defined(__aarch64__)
#define LANEWISE_FOR_ISA(isa, function) \
  ((isa) == ::lanewise::cpu::Isa::kNeon ? ::lanewise::cpu::neon::function : ::lanewise::cpu::scalar::function)
#else
#define LANEWISE_FOR_ISA(isa, function) (static_cast<void>(isa), ::lanewise::cpu::scalar::function)
#endif

// Arrays of vectors stay in registers only if every loop over them is unrolled, whatever the -O level.
#define LANEWISE_UNROLL _Pragma("GCC unroll 32")

namespace lanewise::cpu {

inline constexpr int kMaxLanes = 16;
inline constexpr int kCacheLineBytes = 64;

// Whether this machine has AVX-512's bf16 dot product, and runs it faster than two f32 multiply-adds.
bool has_fast_pair_dot();

}  // namespace lanewise::cpu
