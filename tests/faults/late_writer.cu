// The worst kernel that an op may follow under PDL: it triggers at once, and writes the op's inputs much
// later.
#include <cstdint>

constexpr int kMaxCopies = 64;
constexpr long long kStallCycles = 4'000'000;  // About 2 ms, in which the host launches all the op's kernels.

struct Copy {
  char* to;  // Both addresses are 16-byte aligned.
  const char* from;
  int64_t bytes;
};

struct Copies {
  Copy list[kMaxCopies];
  int count;
};

__global__ void __launch_bounds__(512) copy_late(const __grid_constant__ Copies copies) {
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
  for (const long long start = clock64(); clock64() - start < kStallCycles;) asm volatile("" ::: "memory");
  const int64_t thread = blockIdx.x * blockDim.x + threadIdx.x, threads = gridDim.x * blockDim.x;
  for (int c = 0; c < copies.count; ++c) {
    const auto [to, from, bytes] = copies.list[c];
    for (int64_t i = thread; i < bytes / 16; i += threads)
      reinterpret_cast<uint4*>(to)[i] = reinterpret_cast<const uint4*>(from)[i];
    if (thread < bytes % 16) to[bytes - 1 - thread] = from[bytes - 1 - thread];
  }
}

// These return a cudaError_t.

extern "C" int write_late(const Copy* list, int count, cudaStream_t stream) {
  if (count > kMaxCopies) return cudaErrorInvalidValue;
  Copies copies{{}, count};
  for (int c = 0; c < count; ++c) copies.list[c] = list[c];
  copy_late<<<8, 512, 0, stream>>>(copies);  // Few blocks, which leave most SMs free for the op.
  return cudaGetLastError();
}

extern "C" int fill(void* to, int byte, size_t bytes, cudaStream_t stream) {
  return cudaMemsetAsync(to, byte, bytes, stream);
}
