// Software prefetching. Any address is safe, so callers need not stop at a tensor's end.
#pragma once

#include "arch/cpu/isa.h"

namespace lanewise::cpu {

LANEWISE_INLINE uintptr_t address_of(const void* data, int64_t offset) {
  return reinterpret_cast<uintptr_t>(data) + offset;
}

LANEWISE_INLINE void prefetch(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address));
}

// For one step of a sequential read. If the range ends inside a further cache line, the next step gets it.
LANEWISE_INLINE void prefetch(uintptr_t address, int bytes) {
  for (int i = 0; i < bytes; i += kCacheLineBytes) prefetch(address + i);
}

// A core tracks only so many cache misses, so a burst of prefetches stalls it as loads would. This queue lets
// an inner loop issue them one at a time, between its multiplies.
class PrefetchQueue {
 public:
  // A copy of the queue's two ends, which an inner loop can keep in registers.
  struct Pending {
    const uintptr_t* next;
    const uintptr_t* end;

    // With none left, it prefetches a cached address: a branch here makes GCC spill the accumulators.
    LANEWISE_INLINE void issue() {
      prefetch(*next);
      next += next != end;
    }

    LANEWISE_INLINE void issue_all() {
      while (next != end) prefetch(*next++);
    }
  };

  // What does not fit is dropped.
  LANEWISE_INLINE void add(uintptr_t address, int bytes) {
    const uintptr_t end = address + bytes;
    for (address &= -uintptr_t{kCacheLineBytes}; address < end && count_ < kCapacity;
         address += kCacheLineBytes) {
      addresses_[count_++] = address;
    }
  }

  // Valid until the next add().
  LANEWISE_INLINE Pending take() {
    const int count = count_;
    count_ = 0;
    addresses_[count] = address_of(addresses_, 0);
    return {addresses_, addresses_ + count};
  }

 private:
  static constexpr int kCapacity = 2560;

  int count_ = 0;
  uintptr_t addresses_[kCapacity + 1];
};

}  // namespace lanewise::cpu
