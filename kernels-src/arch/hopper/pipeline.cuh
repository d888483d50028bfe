// Warp specialization: a producer warpgroup fills shared memory while consumer warpgroups multiply. They meet
// at mbarriers, never at a barrier of the whole block.
#pragma once

#include "arch/nvidia/tiles.cuh"

namespace lanewise::gpu {

inline constexpr int kWarpgroupThreads = 4 * kLanes;

// A warp's number among the consumers, or a negative one in the producer, which is the first warpgroup. The
// shuffle tells the compiler that the value is warp-uniform.
LANEWISE_DEVICE int consumer_warp_id() { return shuffle(warp_id(), 0) - kWarpgroupThreads / kLanes; }

// setmaxnreg. The producer must give up as many registers as the consumers take.
template <int kRegisters>
LANEWISE_DEVICE void give_registers_down_to() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
LANEWISE_DEVICE void take_registers_up_to() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kThreads>
LANEWISE_DEVICE void sync_consumers() {
  asm volatile("bar.sync 15, %0;" ::"n"(kThreads) : "memory");
}

// A barrier for the two warps that pass the same `pair`. It orders shared memory. It uses the same named
// barriers as PingPong, so a kernel may use only one of the two.
LANEWISE_DEVICE void sync_warp_pair(int pair) { asm volatile("bar.sync %0, 64;" ::"r"(1 + pair) : "memory"); }

// Ping-pong scheduling: consumer warpgroups take turns at the tensor cores, in rotation. All must take the
// same number of turns.
template <int kGroups>
struct PingPong {
  int own;

  LANEWISE_DEVICE void start() const {
    if (own == kGroups - 1) pass();
  }
  LANEWISE_DEVICE void take() const { asm volatile("bar.sync %0, 256;" ::"r"(1 + own)); }
  LANEWISE_DEVICE void pass() const {
    asm volatile("bar.arrive %0, 256;" ::"r"(own == kGroups - 1 ? 1 : 2 + own));
  }
};

// mbarriers, named by their shared_address. A phase completes when all its arrivals and bytes are in.
LANEWISE_DEVICE void initialize_barrier(uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

LANEWISE_DEVICE void wait_for_phase(uint32_t barrier, uint32_t phase) {
  asm volatile(
      "{ .reg .pred done;\n"
      "retry: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra retry; }" ::"r"(barrier),
      "r"(phase % 2)
      : "memory");
}

// The barriers of a pipeline of stages. Each stage has a full barrier, which consumers wait on, and an empty
// one, which the producer waits on. Iteration i uses stage i % kStages.
template <int kStages>
struct StageRing {
  static constexpr uint32_t kBytes = 2 * kStages * sizeof(uint64_t);

  uint32_t base;

  // One thread calls this, before a sync_block.
  LANEWISE_DEVICE void initialize(int producer_threads, int consumer_warps) const {
    for (int i = 0; i < 2 * kStages; ++i)
      initialize_barrier(shared_address(base + 8 * i),
                         i < kStages ? producer_threads : consumer_warps * kLanes);
  }

  // A new mbarrier reports the phase before its first as complete, so every stage starts out empty.
  LANEWISE_DEVICE void wait_until_empty(uint32_t iteration) const {
    wait_for_phase(empty_barrier(iteration), iteration / kStages + 1);
  }
  LANEWISE_DEVICE void wait_until_full(uint32_t iteration) const {
    wait_for_phase(full_barrier(iteration), iteration / kStages);
  }

  // Arrives once all the cp.async copies that this thread has issued are complete.
  LANEWISE_DEVICE void mark_full(uint32_t iteration) const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(full_barrier(iteration))
                 : "memory");
  }

  // Makes the full barrier also wait for `bytes` from TMA, and returns that barrier for the copy to signal.
  LANEWISE_DEVICE uint32_t expect_bytes(uint32_t iteration, uint32_t bytes) const {
    asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(full_barrier(iteration)), "r"(bytes)
                 : "memory");
    return full_barrier(iteration);
  }

  // Every consumer thread calls this. Electing one lane is no faster, and racecheck reports it as a race.
  LANEWISE_DEVICE void mark_empty(uint32_t iteration) const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(empty_barrier(iteration)) : "memory");
  }

 private:
  LANEWISE_DEVICE uint32_t full_barrier(uint32_t iteration) const {
    return shared_address(base + 8 * (iteration % kStages));
  }
  LANEWISE_DEVICE uint32_t empty_barrier(uint32_t iteration) const {
    return full_barrier(iteration) + 8 * kStages;
  }
};

}  // namespace lanewise::gpu
