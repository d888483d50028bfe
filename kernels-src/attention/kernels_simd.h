// Every attention kernel. Compiled once for each instruction set.
// clang-format off
#include "arch/cpu/lines_simd.h"
#include "arch/cpu/panels_simd.h"
#include "attention/softmax_simd.h"
#include "attention/walk_simd.h"
#include "attention/strips_simd.h"
#include "attention/decode_simd.h"
#include "attention/prefill_simd.h"
#include "attention/forward_simd.h"
#include "attention/backward_simd.h"
// clang-format on
