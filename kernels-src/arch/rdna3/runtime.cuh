// Launching kernels on RDNA3.
#pragma once

#include "arch/base.cuh"

// HIP's second bound counts waves on a SIMD, and any register count leaves the four that we want.
#define LANEWISE_BLOCKS_OF(threads, blocks_per_sm) __launch_bounds__(threads)

#define LANEWISE_IN_PLACE const

namespace lanewise::gpu {

inline constexpr Vendor kVendor = Vendor::kRdna3;

// Clears the error, which torch's next launch would raise again, and names its cause.
Status take_error(hipError_t error);

inline Status status_of(hipError_t error) { return error == hipSuccess ? Status{} : take_error(error); }

template <auto kKernel, class... Args>
Status launch(const Context& context, int64_t blocks, int threads, int shared_bytes, const Args&... args) {
  // A dispatch packet counts threads, in 32 bits.
  if (blocks * threads > UINT32_MAX) return {"the call needs more blocks than one launch allows"};
  if (context.logged_op)
    log_launch(context.logged_op, typeid(KernelName<kKernel>), blocks, threads, shared_bytes);
  void* arguments[] = {const_cast<Args*>(&args)...};
  static_assert(std::is_same_v<decltype(kKernel), void (*)(Args...)>);
  return status_of(hipLaunchKernel(reinterpret_cast<const void*>(kKernel),
                                   dim3(static_cast<uint32_t>(blocks)), dim3(threads), arguments,
                                   shared_bytes, static_cast<hipStream_t>(context.stream)));
}

// Kernels on a stream never overlap here.
LANEWISE_DEVICE void pdl_wait() {}
LANEWISE_DEVICE void pdl_trigger() {}

}  // namespace lanewise::gpu
