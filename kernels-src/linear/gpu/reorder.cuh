// Permutes each 32 values of an input into the order in which a format's GEMM decoder yields weights.
// Permuting the weights instead, each time they are read, would double the decoder's work.
#pragma once

#include "formats/gpu.cuh"
#include "linear/gpu/groups.cuh"

namespace lanewise::linear_gpu {

inline constexpr int kReorderThreads = 512;

template <class Order>
__global__ void __launch_bounds__(kReorderThreads)
    reorder_inputs(const uint16_t* x, int64_t x_stride, int vectors, Indices ids, int experts,
                   uint16_t* out) {
  using namespace gpu;
  // Trigger first: the GEMM kernel reads nothing before its own PDL wait, so it can set up meanwhile.
  pdl_trigger();
  pdl_wait();
  const uint32_t parts = ceil_div(vectors, kReorderThreads);
  const int64_t row = blockIdx.x / parts;
  const int vector = blockIdx.x % parts * kReorderThreads + threadIdx.x;
  if (vector >= vectors || (ids.data && !names_expert(ids[row], experts))) return;
  const uint32_t* block = reinterpret_cast<const uint32_t*>(x + row * x_stride) + vector / 4 * 16;
  reinterpret_cast<Vector16*>(out)[row * vectors + vector] = Order::vector(block, vector % 4);
}

// Points `x` at a permuted copy, if the decoder needs one. With `ids`, it skips the inputs that have no
// expert, which may never have been written.
template <class Order>
Status reorder(const uint16_t*& x, int64_t& x_stride, int inputs, int size_k, const gpu::Context& context,
               Indices ids, int experts) {
  if constexpr (!std::is_same_v<Order, gpu::NaturalOrder>) {
    uint16_t* copy = context.scratch.allocate<uint16_t>(int64_t{inputs} * size_k);
    const int vectors = size_k / gpu::kVectorElements;
    LANEWISE_TRY(
        gpu::launch<reorder_inputs<Order>>(context, int64_t{inputs} * ceil_div(vectors, kReorderThreads),
                                           kReorderThreads, 0, x, x_stride, vectors, ids, experts, copy));
    x = copy;
    x_stride = size_k;
  }
  return {};
}

}  // namespace lanewise::linear_gpu
