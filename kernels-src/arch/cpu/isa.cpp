// What this machine can run, and the row passes that every family shares.
#include "arch/cpu/isa.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include "arch/cpu/rows.h"

#define LANEWISE_SIMD_SOURCE "arch/cpu/rows_simd.h"
#include "arch/cpu/for_each_isa.h"

namespace lanewise::cpu {
namespace {

struct Features {
  bool avx2 = false, avx512 = false, fast_pair_dot = false, neon = false;
};

Features detect_features() {
  Features features;
#if defined(__x86_64__)
  const auto has = [](unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; };
  unsigned a, b, c, d;
  if (!__get_cpuid(1, &a, &b, &c, &d) || !has(c, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C)) return features;

  // The operating system must save the wide registers too.
  constexpr unsigned kYmmState = 0x06, kZmmState = 0xE6;
  unsigned saved;
  asm volatile("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
  if (!__get_cpuid_count(7, 0, &a, &b, &c, &d)) return features;
  features.avx2 = has(saved, kYmmState) && has(b, bit_AVX2);
  features.avx512 = features.avx2 && has(saved, kZmmState) &&
                    has(b, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);

  // Zen issues the dot product at the rate of a multiply-add. Intel's cores split it into several steps.
  const bool has_pair_dot = __get_cpuid_count(7, 1, &a, &b, &c, &d) && has(a, bit_AVX512BF16);
  const bool is_amd = __get_cpuid(0, &a, &b, &c, &d) && b == signature_AMD_ebx;
  features.fast_pair_dot = features.avx512 && has_pair_dot && is_amd;
#elif defined(__aarch64__)
  features.neon = true;
#endif
  return features;
}

const Features& features() {
  static const Features detected = detect_features();
  return detected;
}

}  // namespace

bool supports(Isa isa) {
  switch (isa) {
    case Isa::kScalar: return true;
    case Isa::kAvx2: return features().avx2;
    case Isa::kAvx512: return features().avx512;
    case Isa::kNeon: return features().neon;
  }
  return false;
}

bool has_fast_pair_dot() { return features().fast_pair_dot; }

void widen_row(Isa isa, Floats from, int count, float* to) {
  LANEWISE_FOR_ISA(isa, widen_row)(from, count, to);
}

void narrow_row(Isa isa, const float* from, int count, DType dtype, void* to) {
  LANEWISE_FOR_ISA(isa, narrow_row)(from, count, dtype, to);
}

void add_row(Isa isa, Floats terms, float factor, int count, float* sums) {
  LANEWISE_FOR_ISA(isa, add_row)(terms, factor, count, sums);
}

}  // namespace lanewise::cpu
