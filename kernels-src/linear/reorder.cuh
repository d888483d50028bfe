// Puts each 32 of an input in the order in which the tiled kernel's MXFP4 decoder yields weights. Reordering
// the weights instead, each time they are read, would double the decoder's work.
#pragma once

#include "arch/gpu.cuh"

namespace lanewise::linear_gpu {

inline constexpr int kReorderThreads = 128;

template <class Order>
__global__ void __launch_bounds__(kReorderThreads)
    reorder_inputs(const uint16_t* x, int64_t x_stride, int blocks, uint16_t* out) {
  using namespace gpu;
  follow_previous_kernel();
  const uint32_t parts = ceil_div(blocks, kReorderThreads);
  const int64_t row = blockIdx.x / parts;
  const int block = blockIdx.x % parts * kReorderThreads + threadIdx.x;
  if (block >= blocks) return;
  Piece pieces[4];
  LANEWISE_UNROLL
  for (int i = 0; i < 4; ++i) pieces[i] = reinterpret_cast<const Piece*>(x + row * x_stride)[4 * block + i];
  LANEWISE_UNROLL
  for (int i = 0; i < 4; ++i)
    reinterpret_cast<Piece*>(out)[4 * (row * blocks + block) + i] = Order::piece(pieces, i);
}

// Points `x` at a reordered copy, where the vendor's decoder has an order of its own.
template <class Order = gpu::Mxfp4InputOrder>
Status reorder_for_mxfp4(const uint16_t*& x, int64_t& x_stride, int inputs, int depth,
                         const gpu::Context& context) {
  if constexpr (!Order::kIsNatural) {
    uint16_t* copy = context.scratch.allocate<uint16_t>(int64_t{inputs} * depth);
    const int blocks = depth / 32;
    LANEWISE_TRY(gpu::launch<reorder_inputs<Order>>(context,
                                                    int64_t{inputs} * ceil_div(blocks, kReorderThreads),
                                                    kReorderThreads, 0, x, x_stride, blocks, copy));
    x = copy;
    x_stride = depth;
  }
  return {};
}

}  // namespace lanewise::linear_gpu
