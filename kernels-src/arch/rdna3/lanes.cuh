// RDNA3's per-thread primitives. nvidia/lanes.cuh says what each shared name means.
#pragma once

#include "arch/base.cuh"

namespace lanewise::gpu {

template <class Element, int kCount>
using Vector = Element __attribute__((ext_vector_type(kCount)));

// readfirstlane puts it in an SGPR, so that arithmetic on it uses the scalar unit.
LANEWISE_DEVICE int warp_id() {
  return __builtin_amdgcn_readfirstlane(static_cast<int>(threadIdx.x / kLanes));
}

// Both order LDS alone: __syncthreads would also drain the global loads in flight and flush L0.
LANEWISE_DEVICE void sync_block() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup", "local");
  // lgkmcnt(0). At the head of a loop, clang 22 can drop the fence's own wait, but never this one.
  __builtin_amdgcn_s_waitcnt(0xFC07);
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup", "local");
}

LANEWISE_DEVICE void sync_warp() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

LANEWISE_DEVICE void sync_block_and_global() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  asm volatile("s_waitcnt vmcnt(0) lgkmcnt(0)\ns_waitcnt_vscnt null, 0" ::: "memory");  // As in sync_block.
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

LANEWISE_DEVICE int arrive(int32_t* counter) {
  return __hip_atomic_fetch_add(counter, 1, __ATOMIC_ACQ_REL, __HIP_MEMORY_SCOPE_AGENT);
}

LANEWISE_DEVICE uint32_t ballot(bool condition) { return __builtin_amdgcn_ballot_w32(condition); }
LANEWISE_DEVICE bool any_lane(bool condition) { return ballot(condition) != 0; }

template <class Value>
LANEWISE_DEVICE Value shuffle(Value value, int lane) {
  auto words = bit_cast<Vector<int, sizeof(Value) / 4>>(value);
  LANEWISE_UNROLL
  for (uint32_t i = 0; i < sizeof(Value) / 4; ++i)
    words[i] = __builtin_amdgcn_ds_bpermute(4 * lane, words[i]);
  return bit_cast<Value>(words);
}

// `lane` must be the same in every lane.
template <class Value>
LANEWISE_DEVICE Value read_lane(Value value, int lane) {
  return bit_cast<Value>(__builtin_amdgcn_readlane(bit_cast<int>(value), lane));
}

template <int kMask, class Value>
LANEWISE_DEVICE Value shuffle_xor(Value value) {
  const int bits = bit_cast<int>(value);
  if constexpr (kMask == 16) {
    return bit_cast<Value>(__builtin_amdgcn_permlanex16(bits, bits, 0x76543210, 0xFEDCBA98, false, true));
  } else {
    constexpr int kRowXmask = 0x160;
    return bit_cast<Value>(__builtin_amdgcn_update_dpp(0, bits, kRowXmask + kMask, 0xF, 0xF, true));
  }
}

template <int kWidth = kLanes>
LANEWISE_DEVICE uint32_t max_of_lanes(uint32_t value) {
  if constexpr (kWidth > 1) return max_of_lanes<kWidth / 2>(greater(value, shuffle_xor<kWidth / 2>(value)));
  return value;
}

// Each byte of `selector` picks one of the eight in (low, high); 0x0C gives zero.
LANEWISE_DEVICE uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  return __builtin_amdgcn_perm(high, low, selector);
}

inline constexpr uint32_t kLowHalves = 0x05040100u, kHighHalves = 0x07060302u;

LANEWISE_DEVICE float fast_exp2(float x) { return __builtin_amdgcn_exp2f(x); }
LANEWISE_DEVICE float fast_log2(float x) { return __builtin_amdgcn_logf(x); }
LANEWISE_DEVICE float fast_reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }

template <class T>
LANEWISE_DEVICE uint32_t pack(float low, float high) {
  if constexpr (kIsBF16<T>) {
    const auto rounded = [](float value) {
      const uint32_t bits = bit_cast<uint32_t>(value);
      return value != value ? 0x7FC00000u : bits + 0x7FFF + (bits >> 16 & 1);
    };
    return pick_bytes(rounded(low), rounded(high), kHighHalves);
  } else {
    return bit_cast<uint32_t>(Vector<_Float16, 2>{static_cast<_Float16>(low), static_cast<_Float16>(high)});
  }
}

// For values that need no rounding.
template <class T>
LANEWISE_DEVICE uint32_t pack_exact(float low, float high) {
  if constexpr (kIsBF16<T>) return pick_bytes(bit_cast<uint32_t>(low), bit_cast<uint32_t>(high), kHighHalves);
  return bit_cast<uint32_t>(__builtin_amdgcn_cvt_pkrtz(low, high));
}

template <class T>
LANEWISE_DEVICE float2 unpack(uint32_t pair) {
  if constexpr (kIsBF16<T>) {
    return {bit_cast<float>(pair << 16), bit_cast<float>(pair & 0xFFFF0000u)};
  } else {
    const auto halves = bit_cast<Vector<_Float16, 2>>(pair);
    return {static_cast<float>(halves.x), static_cast<float>(halves.y)};
  }
}

// sum plus the dot product of two pairs, in f32.
template <class T>
LANEWISE_DEVICE float dot2(uint32_t a, uint32_t b, float sum) {
  if constexpr (kIsBF16<T>) {
    using Bits = Vector<short, 2>;
    return __builtin_amdgcn_fdot2_f32_bf16(bit_cast<Bits>(a), bit_cast<Bits>(b), sum, false);
  } else {
    using Halves = Vector<_Float16, 2>;
    return __builtin_amdgcn_fdot2(bit_cast<Halves>(a), bit_cast<Halves>(b), sum, false);
  }
}

// The explicit address space avoids flat loads, which also count against LDS waits.
template <class Value>
LANEWISE_DEVICE Value load_global(const void* from) {
  // clang cannot copy a struct out of another address space, so load it as a built-in vector.
  using Plain = std::conditional_t<std::is_same_v<Value, Vector16>, Vector<uint32_t, 4>, Value>;
  const Plain value = *(const Plain __attribute__((address_space(1)))*)from;
  return bit_cast<Value>(value);
}

LANEWISE_DEVICE void store_global(void* to, const Vector16& vector) {
  using Plain = Vector<uint32_t, 4>;
  *(Plain __attribute__((address_space(1)))*)to = bit_cast<Plain>(vector);
}

LANEWISE_DEVICE Vector16 load_streaming(const void* from) { return load_global<Vector16>(from); }
LANEWISE_DEVICE Vector16 load_evicting(const void* from) { return load_global<Vector16>(from); }

LANEWISE_DEVICE uint32_t load_byte(const uint8_t* from) { return load_global<uint8_t>(from); }

LANEWISE_DEVICE void prefetch(const void*, int = 0) {}

template <class Value>
LANEWISE_DEVICE Value opaque(Value value) {
  asm volatile("" : "+v"(value));
  return value;
}

}  // namespace lanewise::gpu
