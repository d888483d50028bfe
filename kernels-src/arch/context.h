// What a kernel borrows from its caller: threads or a stream, and scratch memory.
//
// Each op is one function, overloaded on the context. The binding validates and allocates outputs, so an op
// trusts its params, and is called only when it has an output element to write.
#pragma once

#include "arch/log.h"
#include "arch/types.h"

namespace lanewise {

// Uninitialized memory on the op's device, 64-byte aligned, that lasts until the op's work is done.
// Call it from the op's own thread.
class Scratch {
 public:
  template <class T>
  T* allocate(int64_t count) {
    return static_cast<T*>(allocate_bytes(count * static_cast<int64_t>(sizeof(T))));
  }

 protected:
  ~Scratch() = default;
  virtual void* allocate_bytes(int64_t bytes) = 0;
};

namespace cpu {

enum class Isa : int32_t { kScalar, kAvx2, kAvx512, kNeon };

// Whether this build and this machine can run `isa`.
bool supports(Isa isa);

struct Context {
  using Task = void (*)(int64_t begin, int64_t end, void* closure);

  Isa isa;
  int threads;
  void (*run_in_parallel)(int64_t count, int64_t grain, Task task, void* closure);
  Scratch& scratch;
  const char* logged_op;  // The name to log under, or null: see log.h.

  // Calls body(begin, end) on at most `threads` disjoint ranges that cover [0, count).
  template <class Body>
  void parallel_for(int64_t count, int64_t grain, Body body) const {
    const Task task = [](int64_t begin, int64_t end, void* f) { (*static_cast<Body*>(f))(begin, end); };
    run_in_parallel(count, grain, task, &body);
  }
};

}  // namespace cpu

namespace gpu {

// Kernels are chosen by these features, never by compute capability.
struct Device {
  int sm_count = 0;        // On RDNA3, "SM" means a workgroup processor (WGP): two CUs.
  int shared_bytes = 0;    // The most shared memory that one block may have.
  bool has_wgmma = false;  // The Hopper path. Clear it to force the portable one.
  bool has_pdl = false;    // Programmatic dependent launch: see arch/gpu.cuh.
};

// Describes the current device, which has number `index`. It does not synchronize, but is worth caching.
Status query_device(int index, Device& device);

struct Context {
  Device device;
  void* stream;
  Scratch& scratch;
  const char* logged_op;  // The name to log under, or null: see log.h.
};

}  // namespace gpu
}  // namespace lanewise
