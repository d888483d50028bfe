// Every attention kernel. Compiled once for each instruction set.
// clang-format off
#include "arch/cpu/matrices_simd.h"
#include "arch/cpu/panels_simd.h"
#include "attention/common/cpu/softmax_simd.h"
#include "attention/dense/cpu/dropout_simd.h"
#include "attention/dense/cpu/e4m3_simd.h"
#include "attention/dense/cpu/walk_simd.h"
#include "attention/dense/cpu/score_tile_simd.h"
#include "attention/dense/cpu/decode_simd.h"
#include "attention/dense/cpu/prefill_simd.h"
#include "attention/dense/cpu/forward_simd.h"
#include "attention/dense/cpu/backward_simd.h"
// clang-format on
