// Clusters: runs of blocks that are resident together, and can read each other's shared memory.
#pragma once

#include <array>

#include "arch/nvidia/runtime.cuh"
#include "arch/nvidia/tiles.cuh"

namespace lanewise::gpu {

inline constexpr int kMaxClusterBlocks = 8;

// How many clusters of each size a card runs at once. That depends on how its processors are grouped, which
// differs between cards of one model.
template <auto kKernel>
std::array<int, kMaxClusterBlocks + 1> count_resident_clusters(const Device& device, int threads,
                                                               int shared_bytes) {
  std::array<int, kMaxClusterBlocks + 1> counts{};
  if (!allow_shared_memory<kKernel>(device).ok()) return counts;
  for (int size = 2; size <= kMaxClusterBlocks; ++size) {
    cudaLaunchAttribute cluster = cluster_of(size);
    const cudaLaunchConfig_t config{dim3(size), dim3(threads), static_cast<size_t>(shared_bytes),
                                    nullptr,    &cluster,      1};
    if (!status_of(cudaOccupancyMaxActiveClusters(&counts[size], kKernel, &config)).ok()) counts[size] = 0;
  }
  return counts;
}

// Among the cluster's threads that have not exited. It orders shared memory.
LANEWISE_DEVICE void sync_cluster() {
  asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

// A block must not exit while another may read it. Unlike sync_cluster, this does not wait for stores to
// land.
LANEWISE_DEVICE void outlast_cluster_readers() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

LANEWISE_DEVICE float4 load_from_block(uint32_t rank, uint32_t offset) {
  float4 values;
  asm volatile(
      "{ .reg .u32 remote; mapa.shared::cluster.u32 remote, %4, %5;\n"
      "ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [remote]; }"
      : "=f"(values.x), "=f"(values.y), "=f"(values.z), "=f"(values.w)
      : "r"(shared_address(offset)), "r"(rank));
  return values;
}

}  // namespace lanewise::gpu
