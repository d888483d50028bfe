// Compiles the file named by LANEWISE_SIMD_SOURCE once for each instruction set, in that set's namespace and
// after its primitives. A translation unit includes this once, after all its other headers.
//
// Only functions that are defined between the pragmas get wide instructions. The namespace is part of their
// names, so the linker can never substitute one for a shared inline function. For the same reason, a SIMD
// source includes only other SIMD sources, and has no include guard. One that needs intrinsics can test
// LANEWISE_COMPILING_AVX2, _AVX512 or _NEON.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <initializer_list>
#include <type_traits>
#include <utility>

#include "arch/cpu/isa.h"
#include "arch/cpu/nibbles.h"
#include "arch/cpu/prefetch.h"

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define LANEWISE_PRAGMA(text) _Pragma(#text)
#if defined(__clang__)
#define LANEWISE_BEGIN_TARGET(features) \
  LANEWISE_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define LANEWISE_END_TARGET LANEWISE_PRAGMA(clang attribute pop)
#else
#define LANEWISE_BEGIN_TARGET(features) \
  LANEWISE_PRAGMA(GCC push_options) LANEWISE_PRAGMA(GCC target(features))
#define LANEWISE_END_TARGET LANEWISE_PRAGMA(GCC pop_options)
#endif

// clang-format off
namespace lanewise::cpu::scalar {
#include "arch/cpu/scalar.h"
#include "arch/cpu/vectors_simd.h"
#include LANEWISE_SIMD_SOURCE
}

#if defined(__x86_64__)
LANEWISE_BEGIN_TARGET("avx2,fma,f16c")
namespace lanewise::cpu::avx2 {
#define LANEWISE_COMPILING_AVX2
#include "arch/cpu/avx2.h"
#include "arch/cpu/vectors_simd.h"
#include LANEWISE_SIMD_SOURCE
#undef LANEWISE_COMPILING_AVX2
}
LANEWISE_END_TARGET

LANEWISE_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl")
namespace lanewise::cpu::avx512 {
#define LANEWISE_COMPILING_AVX512
#include "arch/cpu/avx512.h"
#include "arch/cpu/vectors_simd.h"
#include LANEWISE_SIMD_SOURCE
#undef LANEWISE_COMPILING_AVX512
}
LANEWISE_END_TARGET

#elif defined(__aarch64__)
namespace lanewise::cpu::neon {
#define LANEWISE_COMPILING_NEON
#include "arch/cpu/neon.h"
#include "arch/cpu/vectors_simd.h"
#include LANEWISE_SIMD_SOURCE
#undef LANEWISE_COMPILING_NEON
}
#endif
// clang-format on
