// Launching kernels on NVIDIA.
#pragma once

#include <atomic>

#include "arch/base.cuh"

#define LANEWISE_BLOCKS_OF(threads, blocks_per_sm) __launch_bounds__(threads, blocks_per_sm)

// For a kernel's argument that is indexed at run time, which would otherwise be copied to local memory.
#define LANEWISE_IN_PLACE const __grid_constant__

namespace lanewise::gpu {

inline constexpr Vendor kVendor = Vendor::kNvidia;

inline Status status_of(cudaError_t error) {
  if (error == cudaSuccess) return {};
  cudaGetLastError();  // Reported here, so the next caller must not see it too.
  return {cudaGetErrorString(error)};
}

inline constexpr int kMaxClusterBlocks = 8;  // What every card with clusters runs.

template <auto kKernel, cudaFuncAttribute kAttribute>
Status set_once_on_each_device(int value) {
  static std::atomic<uint64_t> allowed{0};
  int index = 0;
  LANEWISE_TRY(status_of(cudaGetDevice(&index)));
  const uint64_t bit = index < 64 ? uint64_t{1} << index : 0;
  if (allowed & bit) return {};
  LANEWISE_TRY(status_of(cudaFuncSetAttribute(kKernel, kAttribute, value)));
  allowed |= bit;
  return {};
}

// A kernel must ask for more than 48 KiB, and for a larger cluster.
template <auto kKernel>
Status allow_sizes(const Device& device, int cluster_blocks, int shared_bytes) {
  if (cluster_blocks > kMaxClusterBlocks)
    LANEWISE_TRY((set_once_on_each_device<kKernel, cudaFuncAttributeNonPortableClusterSizeAllowed>(1)));
  if (shared_bytes <= 48 * 1024) return {};
  return set_once_on_each_device<kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize>(device.shared_bytes);
}

inline cudaLaunchAttribute cluster_of(int blocks) {
  cudaLaunchAttribute cluster{};
  cluster.id = cudaLaunchAttributeClusterDimension;
  cluster.val.clusterDim = {static_cast<uint32_t>(blocks), 1, 1};
  return cluster;
}

// A cluster of more than one block needs sm_90.
template <auto kKernel, class... Args>
Status launch_clusters(const Context& context, int64_t blocks, int cluster_blocks, int threads,
                       int shared_bytes, const Args&... args) {
  if (blocks > INT32_MAX) return {"the call needs more blocks than one launch allows"};
  if (context.logged_op)
    log_launch(context.logged_op, typeid(KernelName<kKernel>), blocks, threads, shared_bytes, cluster_blocks);
  LANEWISE_TRY(allow_sizes<kKernel>(context.device, cluster_blocks, shared_bytes));
  cudaLaunchAttribute attributes[2] = {};
  cudaLaunchConfig_t config{
      dim3(static_cast<uint32_t>(blocks)),       dim3(threads), static_cast<size_t>(shared_bytes),
      static_cast<cudaStream_t>(context.stream), attributes,    0};
  if (context.device.has_pdl) {
    cudaLaunchAttribute& overlap = attributes[config.numAttrs++];
    overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    overlap.val.programmaticStreamSerializationAllowed = 1;
  }
  if (cluster_blocks > 1) attributes[config.numAttrs++] = cluster_of(cluster_blocks);
  return status_of(cudaLaunchKernelEx(&config, kKernel, args...));
}

template <auto kKernel, class... Args>
Status launch(const Context& context, int64_t blocks, int threads, int shared_bytes, const Args&... args) {
  return launch_clusters<kKernel>(context, blocks, 1, threads, shared_bytes, args...);
}

LANEWISE_DEVICE void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#ifdef LANEWISE_PDL_STALL  // For tests/faults/test_pdl.py: gives the next kernel this many cycles' lead.
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
  for (const long long start = clock64(); clock64() - start < LANEWISE_PDL_STALL;)
    asm volatile("" ::: "memory");
#endif
#endif
}

LANEWISE_DEVICE void pdl_trigger() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

}  // namespace lanewise::gpu
