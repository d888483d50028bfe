// TMA: one thread's instruction copies a whole panel of a tile, swizzle included.
#pragma once

#include <cuda.h>

#include <array>

#include "arch/hopper/pipeline.cuh"

namespace lanewise::gpu {

// Describes a 16-bit tensor of [outer, row, middle, column], with contiguous columns. A copy takes a box of
// rows and columns at one outer and middle index. Pass it to the kernel as a __grid_constant__.
struct TensorMap {
  CUtensorMap map;
  bool is_usable;  // TMA cannot describe every view.

  // Sizes and element strides are innermost first. A copy takes `box_rows` rows.
  static TensorMap describe(void* data, std::array<int64_t, 4> sizes, std::array<int64_t, 3> strides,
                            int box_rows) {
    static const auto encode = [] {
      void* function = nullptr;
      if (cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault,
                                           nullptr) != cudaSuccess) {
        cudaGetLastError();
      }
      return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
    }();
    TensorMap result{};
    cuuint64_t extents[4], steps[3];
    for (int i = 0; i < 4; ++i) extents[i] = sizes[i];
    for (int i = 0; i < 3; ++i) {
      if (sizes[i + 1] > 1 && strides[i] == 0) return result;
      steps[i] = sizes[i + 1] > 1 ? 2 * strides[i] : kVectorBytes;
    }
    const cuuint32_t box[4] = {64, 1, static_cast<cuuint32_t>(box_rows), 1}, dense[4] = {1, 1, 1, 1};
    result.is_usable =
        encode && data &&
        encode(&result.map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, data, extents, steps, box, dense,
               CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
               CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
    return result;
  }

  // Fetches the descriptor early, so that the first copy need not wait for it.
  LANEWISE_DEVICE void prefetch() const { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

  // One thread calls this, before its mark_full. Columns past the tensor's end arrive as zeros.
  template <class Tile, int kStages>
  LANEWISE_DEVICE void copy(Tile tile, int outer, int first_row, int middle, StageRing<kStages> ring,
                            uint32_t iteration, int first_column = 0) const {
    const uint32_t barrier = ring.expect_bytes(iteration, Tile::kBytes);
    LANEWISE_UNROLL
    for (int column = 0; column < Tile::kColumns; column += 64) {
      asm volatile(
          "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, "
          "%4, %5}], [%6];" ::"r"(shared_address(tile.base + tile.place(0, column / 8))),
          "l"(&map), "r"(first_column + column), "r"(middle), "r"(first_row), "r"(outer), "r"(barrier)
          : "memory");
    }
  }
};

}  // namespace lanewise::gpu
