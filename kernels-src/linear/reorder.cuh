// Puts each 32 of an input in the order in which the tiled kernel's MXFP4 decoder yields weights. Reordering
// the weights instead, each time they are read, would double the decoder's work.
#pragma once

#include "linear/groups.cuh"

namespace lanewise::linear_gpu {

inline constexpr int kReorderThreads = 512;

template <class Order>
__global__ void __launch_bounds__(kReorderThreads)
    reorder_inputs(const uint16_t* x, int64_t x_stride, int pieces, Indices ids, int experts, uint16_t* out) {
  using namespace gpu;
  // The tiled kernel reads nothing before its own wait, so it may set itself up meanwhile.
  let_next_kernel_start();
  wait_for_previous_kernel();
  const uint32_t parts = ceil_div(pieces, kReorderThreads);
  const int64_t row = blockIdx.x / parts;
  const int piece = blockIdx.x % parts * kReorderThreads + threadIdx.x;
  if (piece >= pieces || (ids.data && !names_expert(ids[row], experts))) return;
  const uint32_t* block = reinterpret_cast<const uint32_t*>(x + row * x_stride) + piece / 4 * 16;
  reinterpret_cast<Piece*>(out)[row * pieces + piece] = Order::piece(block, piece % 4);
}

// Points `x` at a reordered copy, where the vendor's decoder has an order of its own. Given an id
// for each input, it leaves out those with no expert, which may never have been written.
template <class Order = gpu::Mxfp4InputOrder>
Status reorder_for_mxfp4(const uint16_t*& x, int64_t& x_stride, int inputs, int depth,
                         const gpu::Context& context, Indices ids = {}, int experts = 0) {
  if constexpr (!Order::kIsNatural) {
    uint16_t* copy = context.scratch.allocate<uint16_t>(int64_t{inputs} * depth);
    const int pieces = depth / gpu::kPieceElements;
    LANEWISE_TRY(
        gpu::launch<reorder_inputs<Order>>(context, int64_t{inputs} * ceil_div(pieces, kReorderThreads),
                                           kReorderThreads, 0, x, x_stride, pieces, ids, experts, copy));
    x = copy;
    x_stride = depth;
  }
  return {};
}

}  // namespace lanewise::linear_gpu
