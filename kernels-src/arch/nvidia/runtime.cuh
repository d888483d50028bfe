// Launching kernels on NVIDIA.
#pragma once

#include <atomic>

#include "arch/base.cuh"

#define LANEWISE_BLOCKS_OF(threads, blocks_per_processor) __launch_bounds__(threads, blocks_per_processor)

namespace lanewise::gpu {

inline constexpr Vendor kVendor = Vendor::kNvidia;

inline Status status_of(cudaError_t error) {
  if (error == cudaSuccess) return {};
  cudaGetLastError();  // Reported here, so the next caller must not see it too.
  return {cudaGetErrorString(error)};
}

// A kernel must ask for more than 48 KiB, once on each device.
template <auto kKernel>
Status allow_shared_memory(const Device& device) {
  static std::atomic<uint64_t> allowed{0};
  int index = 0;
  LANEWISE_TRY(status_of(cudaGetDevice(&index)));
  const uint64_t bit = index < 64 ? uint64_t{1} << index : 0;
  if (allowed & bit) return {};
  LANEWISE_TRY(status_of(
      cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, device.shared_bytes)));
  allowed |= bit;
  return {};
}

template <auto kKernel, class... Args>
Status launch(const Context& context, int64_t blocks, int threads, int shared_bytes, const Args&... args) {
  if (blocks > INT32_MAX) return {"the call needs more blocks than one launch allows"};
  if (shared_bytes > 48 * 1024) LANEWISE_TRY(allow_shared_memory<kKernel>(context.device));
  cudaLaunchAttribute overlap{};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<uint32_t>(blocks));
  config.blockDim = dim3(threads);
  config.dynamicSmemBytes = shared_bytes;
  config.stream = static_cast<cudaStream_t>(context.stream);
  config.attrs = &overlap;
  config.numAttrs = context.device.overlaps_launches ? 1 : 0;
  return status_of(cudaLaunchKernelEx(&config, kKernel, args...));
}

LANEWISE_DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

LANEWISE_DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

}  // namespace lanewise::gpu
