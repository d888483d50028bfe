// NVIDIA's per-thread primitives: barriers, shuffles, conversions and loads.
#pragma once

#include "arch/base.cuh"

namespace lanewise::gpu {

inline constexpr uint32_t kAllLanes = 0xFFFFFFFFu;

LANEWISE_DEVICE int warp_id() { return static_cast<int>(threadIdx.x / kLanes); }

// Both order shared memory.
LANEWISE_DEVICE void sync_block() { __syncthreads(); }
LANEWISE_DEVICE void sync_warp() { __syncwarp(); }

// A barrier after which the block also sees its own writes to global memory.
LANEWISE_DEVICE void sync_block_and_global() { __syncthreads(); }

// Adds 1 to a counter that blocks share, and gives what it held. Once a barrier has passed this on, the block
// sees all that the earlier arrivals wrote before theirs.
LANEWISE_DEVICE int arrive(int32_t* counter) {
  int before;
  asm volatile("atom.acq_rel.gpu.global.add.s32 %0, [%1], 1;" : "=r"(before) : "l"(counter) : "memory");
  return before;
}

LANEWISE_DEVICE uint32_t ballot(bool condition) { return __ballot_sync(kAllLanes, condition); }
LANEWISE_DEVICE bool any_lane(bool condition) { return __any_sync(kAllLanes, condition); }

// any_lane over a warpgroup: the four warps that pass the same `group`. Uses named barrier 1 + group.
LANEWISE_DEVICE bool any_in_warpgroup(bool condition, int group) {
  uint32_t result;
  asm volatile(
      "{ .reg .pred own, any; setp.ne.u32 own, %1, 0; bar.red.or.pred any, %2, 128, own; "
      "selp.u32 %0, 1, 0, any; }"
      : "=r"(result)
      : "r"(uint32_t{condition}), "r"(1 + group));
  return any_lane(result);  // Tells the compiler that the result is warp-uniform.
}

template <class Value>
LANEWISE_DEVICE Value shuffle(Value value, int lane) {
  return __shfl_sync(kAllLanes, value, lane);
}

template <int kMask, class Value>
LANEWISE_DEVICE Value shuffle_xor(Value value) {
  return __shfl_xor_sync(kAllLanes, value, kMask);
}

LANEWISE_DEVICE uint32_t max_of_lanes(uint32_t value) { return __reduce_max_sync(kAllLanes, value); }

LANEWISE_DEVICE float fast_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

LANEWISE_DEVICE float fast_log2(float x) { return __log2f(x); }

LANEWISE_DEVICE float fast_reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

template <class T>
LANEWISE_DEVICE uint32_t pack(float low, float high) {
  uint32_t pair;
  if constexpr (kIsBF16<T>) {
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  }
  return pair;
}

template <class T>
LANEWISE_DEVICE float2 unpack(uint32_t pair) {
  if constexpr (kIsBF16<T>) {
    return {bit_cast<float>(pair << 16), bit_cast<float>(pair & 0xFFFF0000u)};
  } else {
    float2 values;
    asm("{ .reg .f16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
        : "=f"(values.x), "=f"(values.y)
        : "r"(pair));
    return values;
  }
}

template <class T>
LANEWISE_DEVICE uint32_t multiply_add_pairs(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t result;
  if constexpr (kIsBF16<T>) {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  } else {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  }
  return result;
}

// sm_80 has a bf16 fma but no bf16 multiply. Adding -0 leaves every product unchanged.
template <class T>
LANEWISE_DEVICE uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  return multiply_add_pairs<T>(a, b, 0x80008000u);
}

// (inside & kMask) | (outside & ~kMask), in one instruction.
template <uint32_t kMask>
LANEWISE_DEVICE uint32_t select_bits(uint32_t inside, uint32_t outside) {
  uint32_t bits;
  asm("lop3.b32 %0, %1, %2, %3, 0xE4;" : "=r"(bits) : "r"(inside), "r"(outside), "n"(kMask));
  return bits;
}

template <class Value>
LANEWISE_DEVICE Value load_global(const void* from) {
  return *static_cast<const Value*>(from);
}

LANEWISE_DEVICE void store_global(void* to, const Vector16& vector) { *static_cast<Vector16*>(to) = vector; }

// Hides a value from the optimizer. What derives from it is then recomputed in the loop, and not hoisted into
// registers that the loop needs.
template <class Value>
LANEWISE_DEVICE Value opaque(Value value) {
  if constexpr (sizeof(Value) == 8) {
    asm volatile("" : "+l"(value));
  } else {
    asm volatile("" : "+r"(value));
  }
  return value;
}

// The cache policy for streamed data. L2 drops it first, and so keeps code, partial sums and prefetches.
LANEWISE_DEVICE uint64_t evict_first() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

// For data that is read once: it bypasses L1.
LANEWISE_DEVICE Vector16 load_streaming(const void* from) {
  Vector16 vector;
  asm volatile("ld.global.nc.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(vector.word[0]), "=r"(vector.word[1]), "=r"(vector.word[2]), "=r"(vector.word[3])
               : "l"(from));
  return vector;
}

// The same, and marked evict-first. Use it for a stream larger than L2, such as weights. Otherwise that would
// flush L2, and each later kernel would fetch its own code from memory again.
LANEWISE_DEVICE Vector16 load_evicting(const void* from) {
  Vector16 vector;
  asm volatile("ld.global.nc.L1::no_allocate.L2::cache_hint.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
               : "=r"(vector.word[0]), "=r"(vector.word[1]), "=r"(vector.word[2]), "=r"(vector.word[3])
               : "l"(from), "l"(evict_first()));
  return vector;
}

// Also brings the 128 bytes around it into L2, since neighbouring scales are read next.
LANEWISE_DEVICE uint32_t load_byte(const uint8_t* from) {
  uint32_t byte;
  asm volatile("ld.global.L2::128B.u8 %0, [%1];" : "=r"(byte) : "l"(from));
  return byte;
}

// L2 is coherent, so a prefetch is safe before the PDL wait.
LANEWISE_DEVICE void prefetch(const void* from) { asm volatile("prefetch.global.L2 [%0];" ::"l"(from)); }

// The address and the size must be multiples of 16.
LANEWISE_DEVICE void prefetch(const void* from, int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
#else
  LANEWISE_NO_UNROLL
  for (int done = 0; done < bytes; done += 128) prefetch(static_cast<const uint8_t*>(from) + done);
#endif
}

}  // namespace lanewise::gpu
