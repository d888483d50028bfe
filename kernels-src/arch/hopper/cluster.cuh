// Thread block clusters: blocks that are resident together, and can reach each other's shared memory.
#pragma once

#include "arch/hopper/pipeline.cuh"
#include "arch/nvidia/runtime.cuh"

namespace lanewise::gpu {

// How many clusters of this size a card runs at once. That depends on how its SMs fall into GPCs, which
// differs even between cards of one model.
template <auto kKernel>
int count_resident_clusters(const Device& device, int size, int threads, int shared_bytes) {
  if (!allow_sizes<kKernel>(device, size, shared_bytes).ok()) return 0;
  cudaLaunchAttribute cluster = cluster_of(size);
  const cudaLaunchConfig_t config{dim3(size), dim3(threads), static_cast<size_t>(shared_bytes),
                                  nullptr,    &cluster,      1};
  int count = 0;
  return status_of(cudaOccupancyMaxActiveClusters(&count, kKernel, &config)).ok() ? count : 0;
}

// A barrier for all of the cluster's threads that have not exited. It orders shared memory.
LANEWISE_DEVICE void sync_cluster() {
  asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

// A block must not exit while another may still access its shared memory. So each thread calls
// end_cluster_traffic after its last remote access, and outlast_cluster_traffic just before it exits. These
// are the arrive and the wait of a cluster barrier. Unlike sync_cluster, they order no memory.
LANEWISE_DEVICE void end_cluster_traffic() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}
LANEWISE_DEVICE void outlast_cluster_traffic() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

LANEWISE_DEVICE float4 load_from_block(uint32_t rank, uint32_t offset) {
  float4 values;
  asm volatile(
      "{ .reg .u32 remote; mapa.shared::cluster.u32 remote, %4, %5;\n"
      "ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [remote]; }"
      : "=f"(values.x), "=f"(values.y), "=f"(values.z), "=f"(values.w)
      : "r"(shared_address(offset)), "r"(rank));
  return values;
}

// A single-use mbarrier that counts the bytes which the cluster's blocks send to this one with st.async. It
// must be at the same offset in every block.
struct Inbox {
  static constexpr uint32_t kBytes = sizeof(uint64_t);

  uint32_t base;

  // One thread calls this, before a sync_cluster.
  LANEWISE_DEVICE void initialize() const {
    initialize_barrier(shared_address(base), 1);
    asm volatile("fence.mbarrier_init.release.cluster; fence.proxy.async;" ::: "memory");
  }

  // One thread calls this, after that sync_cluster.
  LANEWISE_DEVICE void expect(uint32_t bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(base)),
                 "r"(bytes)
                 : "memory");
  }

  LANEWISE_DEVICE void send(uint32_t rank, uint32_t offset, float4 values) const {
    asm volatile(
        "{ .reg .u32 remote, barrier;\n"
        "mapa.shared::cluster.u32 remote, %4, %6; mapa.shared::cluster.u32 barrier, %5, %6;\n"
        "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [remote], {%0, %1, %2, %3}, [barrier]; "
        "}" ::"f"(values.x),
        "f"(values.y), "f"(values.z), "f"(values.w), "r"(shared_address(offset)), "r"(shared_address(base)),
        "r"(rank)
        : "memory");
  }

  LANEWISE_DEVICE void wait() const { wait_for_phase(shared_address(base), 0); }
};

}  // namespace lanewise::gpu
