// Asks the runtime what the device can do.
#include "arch/gpu.cuh"

#if defined(__HIP__)

namespace lanewise::gpu {

Status query_device(int index, Device& device) {
  device = {};
  LANEWISE_TRY(
      status_of(hipDeviceGetAttribute(&device.processors, hipDeviceAttributeMultiprocessorCount, index)));
  return status_of(
      hipDeviceGetAttribute(&device.shared_bytes, hipDeviceAttributeMaxSharedMemoryPerBlock, index));
}

}  // namespace lanewise::gpu

#else

#include "arch/hopper/wgmma.cuh"

namespace lanewise::gpu {

// Never launched. A feature needs both the card and code built for it, and a Hopper card may be running PTX
// for sm_80, so this kernel's attributes tell which code the driver picked.
__global__ void __launch_bounds__(LANEWISE_HAS_WGMMA ? 2 * kLanes : kLanes) feature_probe() {}

Status query_device(int index, Device& device) {
  cudaFuncAttributes probe{};
  LANEWISE_TRY(status_of(cudaFuncGetAttributes(&probe, feature_probe)));
  device.has_wgmma = probe.maxThreadsPerBlock == 2 * kLanes;
  device.overlaps_launches = probe.ptxVersion >= 90;
  LANEWISE_TRY(status_of(cudaDeviceGetAttribute(&device.processors, cudaDevAttrMultiProcessorCount, index)));
  return status_of(
      cudaDeviceGetAttribute(&device.shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, index));
}

}  // namespace lanewise::gpu

#endif
