// cp.async and ldmatrix at half their width, for elements of one byte.
#pragma once

#include "arch/nvidia/tiles.cuh"

namespace lanewise::gpu {

// As copy_async, for 8 bytes.
LANEWISE_DEVICE void copy_half_async(uint32_t offset, const void* from, bool present) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 8, %2;" ::"r"(shared_address(offset)), "l"(from),
               "r"(present ? 8 : 0));
}

// As ldmatrix_x4, for two matrices.
template <bool kTranspose>
LANEWISE_DEVICE void ldmatrix_x2(uint32_t (&to)[2], uint32_t offset) {
#define LANEWISE_LDMATRIX(modifier)                                                   \
  asm volatile("ldmatrix.sync.aligned.m8n8.x2" modifier ".shared.b16 {%0, %1}, [%2];" \
               : "=r"(to[0]), "=r"(to[1])                                             \
               : "r"(shared_address(offset)))
  if constexpr (kTranspose) {
    LANEWISE_LDMATRIX(".trans");
  } else {
    LANEWISE_LDMATRIX("");
  }
#undef LANEWISE_LDMATRIX
}

}  // namespace lanewise::gpu
