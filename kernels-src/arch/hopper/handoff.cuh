// Lets one warpgroup copy while others multiply, with no barrier across the block.
#pragma once

#include "arch/nvidia/tiles.cuh"

namespace lanewise::gpu {

inline constexpr int kWarpgroupThreads = 4 * kLanes;

// The first warpgroup copies, and gets negative numbers. The shuffle tells the compiler that a warp agrees.
LANEWISE_DEVICE int warp_after_copiers() { return shuffle(warp_id(), 0) - kWarpgroupThreads / kLanes; }

// The warpgroups of a block trade registers: those that give must make up for those that take.
template <int kRegisters>
LANEWISE_DEVICE void give_registers_down_to() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
LANEWISE_DEVICE void take_registers_up_to() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kThreads>
LANEWISE_DEVICE void sync_multipliers() {
  asm volatile("bar.sync 15, %0;" ::"n"(kThreads) : "memory");
}

// A barrier for the two warps that name the same pair. It orders shared memory. Not for use beside turns.
LANEWISE_DEVICE void sync_warp_pair(int pair) { asm volatile("bar.sync %0, 64;" ::"r"(1 + pair) : "memory"); }

// Makes the multiplying warpgroups go in rotation. Each must take as many turns as the others.
template <int kGroups>
struct WarpgroupTurns {
  int own;

  LANEWISE_DEVICE void start() const {
    if (own == kGroups - 1) pass();
  }
  LANEWISE_DEVICE void take() const { asm volatile("bar.sync %0, 256;" ::"r"(1 + own)); }
  LANEWISE_DEVICE void pass() const {
    asm volatile("bar.arrive %0, 256;" ::"r"(own == kGroups - 1 ? 1 : 2 + own));
  }
};

// Barriers in shared memory, by their shared_address. A round ends when its arrivals and bytes are all in.
LANEWISE_DEVICE void initialize_barrier(uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

LANEWISE_DEVICE void wait_for_round(uint32_t barrier, uint32_t round) {
  asm volatile(
      "{ .reg .pred done;\n"
      "retry: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra retry; }" ::"r"(barrier),
      "r"(round % 2)
      : "memory");
}

// A ring of stages, each with two barriers in shared memory: filled, and freed.
// Turn t uses stage t % kStages.
template <int kStages>
struct StageRing {
  static constexpr uint32_t kBytes = 2 * kStages * sizeof(uint64_t);

  uint32_t base;

  // For one thread, before a sync_block.
  LANEWISE_DEVICE void initialize(int copying_threads, int using_warps) const {
    for (int i = 0; i < 2 * kStages; ++i)
      initialize_barrier(shared_address(base + 8 * i), i < kStages ? copying_threads : using_warps * kLanes);
  }

  // A new barrier counts as having finished the round before its first.
  LANEWISE_DEVICE void wait_until_free(uint32_t turn) const {
    wait_for_round(freed(turn), turn / kStages + 1);
  }
  LANEWISE_DEVICE void wait_until_filled(uint32_t turn) const {
    wait_for_round(filled(turn), turn / kStages);
  }

  // Takes effect when this thread's copies so far have landed.
  LANEWISE_DEVICE void mark_filled(uint32_t turn) const {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(filled(turn)) : "memory");
  }

  // Holds the turn back until TMA has delivered this much more to the barrier returned.
  LANEWISE_DEVICE uint32_t expect_bytes(uint32_t turn, uint32_t bytes) const {
    asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(filled(turn)), "r"(bytes) : "memory");
    return filled(turn);
  }

  // For every thread that uses the stage. One lane for its warp is no faster, and racecheck cannot follow it.
  LANEWISE_DEVICE void mark_free(uint32_t turn) const {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(freed(turn)) : "memory");
  }

 private:
  LANEWISE_DEVICE uint32_t filled(uint32_t turn) const { return shared_address(base + 8 * (turn % kStages)); }
  LANEWISE_DEVICE uint32_t freed(uint32_t turn) const { return filled(turn) + 8 * kStages; }
};

}  // namespace lanewise::gpu
