// The GPU arch layer: the primitives of one vendor, and helpers on top of them. Both vendors' folders define
// the same names.
#pragma once

#if defined(__HIP__)
#include "arch/rdna3/lanes.cuh"
#include "arch/rdna3/runtime.cuh"
#include "arch/rdna3/tiles.cuh"
#else
#include "arch/nvidia/lanes.cuh"
#include "arch/nvidia/runtime.cuh"
#include "arch/nvidia/tiles.cuh"
#endif

namespace lanewise::gpu {

// With programmatic dependent launch (PDL, from sm_90 on), a kernel starts before the previous one on its
// stream has finished. Every kernel must pass this PDL wait before it writes anything, or reads what an
// earlier kernel wrote. The trigger then lets the next kernel start in the same way.
LANEWISE_DEVICE void pdl_wait_and_trigger() {
  pdl_wait();
  pdl_trigger();
}

// A read before the PDL wait is speculative: the previous kernel may still change the value. It may steer a
// prefetch, but whatever a result depends on must be read again after the wait.
enum class Reading { kAfterWait, kSpeculative };

// A speculative read is volatile, to bypass L1. Otherwise the read after the wait could hit the stale copy.
template <Reading kReading, class Integer>
LANEWISE_DEVICE Integer read(const Integer* from) {
  if constexpr (kReading == Reading::kSpeculative) return *static_cast<const volatile Integer*>(from);
  return *from;
}

template <Reading kReading>
LANEWISE_DEVICE int64_t read_index(Indices indices, int64_t i) {
  return indices.is_int64 ? read<kReading>(static_cast<const int64_t*>(indices.data) + i)
                          : read<kReading>(static_cast<const int32_t*>(indices.data) + i);
}

LANEWISE_DEVICE float fast_exp(float x) { return fast_exp2(x * kLog2E); }
LANEWISE_DEVICE float fast_sigmoid(float x) { return fast_reciprocal(1.0f + fast_exp(-x)); }

// For a value that every lane has. The shuffle tells ptxas that it is warp-uniform, which frees registers.
LANEWISE_DEVICE int uniform(int value) { return shuffle(value, 0); }

// Combines a value over each aligned group of kWidth lanes. Every lane gets the result.
template <int kWidth = kLanes, class Value, class Combine>
LANEWISE_DEVICE Value reduce_lanes(Value value, Combine combine) {
  if constexpr (kWidth == 1) {
    return value;
  } else {
    return reduce_lanes<kWidth / 2>(combine(value, shuffle_xor<kWidth / 2>(value)), combine);
  }
}

struct Sum {
  template <class Value>
  LANEWISE_DEVICE Value operator()(Value a, Value b) const {
    return a + b;
  }
};

struct Max {
  LANEWISE_DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
  LANEWISE_DEVICE uint32_t operator()(uint32_t a, uint32_t b) const { return greater(a, b); }
};

// Only thread 0 gets the sum. Overwrites the start of shared memory, one float for each warp.
template <int kThreads>
LANEWISE_DEVICE float sum_over_block(float value) {
  float* warp_sums = shared_at<float>(0);
  value = reduce_lanes(value, Sum{});
  if (lane_id() == 0) warp_sums[warp_id()] = value;
  sync_block();
  for (int warp = 1; warp < kThreads / kLanes; ++warp) value += warp_sums[warp];
  return value;
}

// An exclusive prefix sum over the block's threads. `room` is shared memory, with one Count for each warp.
template <class Count>
LANEWISE_DEVICE Count sum_before(Count value, Count* room) {
  Count through = value;
  LANEWISE_UNROLL
  for (int distance = 1; distance < kLanes; distance *= 2) {
    const Count earlier = shuffle(through, (lane_id() - distance) & (kLanes - 1));
    if (lane_id() >= distance) through += earlier;
  }
  if (lane_id() == kLanes - 1) room[warp_id()] = through;
  sync_block();
  return through - value + reduce_lanes(lane_id() < warp_id() ? room[lane_id()] : 0, Sum{});
}

// For types chosen at run time, outside inner loops.
LANEWISE_DEVICE float load_float(Floats from, int64_t i) {
  if (from.dtype == DType::kF32) return static_cast<const float*>(from.data)[i];
  const uint32_t bits = static_cast<const uint16_t*>(from.data)[i];
  return from.dtype == DType::kBF16 ? unpack<BF16>(bits).x : unpack<F16>(bits).x;
}

LANEWISE_DEVICE uint32_t pack(DType dtype, float low, float high) {
  return dtype == DType::kBF16 ? pack<BF16>(low, high) : pack<F16>(low, high);
}

LANEWISE_DEVICE void store_float(void* to, DType dtype, int64_t i, float value) {
  if (dtype == DType::kF32) {
    static_cast<float*>(to)[i] = value;
  } else {
    static_cast<uint16_t*>(to)[i] = static_cast<uint16_t>(pack(dtype, value, 0.0f));
  }
}

// Values that are aligned so that they load and store as vectors.
template <class Value, int kCount>
struct alignas(lesser<int>(sizeof(Value) * kCount, kVectorBytes)) AlignedArray {
  Value values[kCount];
};

// `i` must be a multiple of kCount.
template <int kCount>
LANEWISE_DEVICE void store_floats(void* to, DType dtype, int64_t i, const float (&values)[kCount]) {
  if constexpr (kCount == 1) {
    store_float(to, dtype, i, values[0]);
  } else if (dtype == DType::kF32) {
    *reinterpret_cast<AlignedArray<float, kCount>*>(static_cast<float*>(to) + i) =
        bit_cast<AlignedArray<float, kCount>>(values);
  } else {
    AlignedArray<uint32_t, kCount / 2> pairs;
    LANEWISE_UNROLL
    for (int j = 0; j < kCount / 2; ++j) pairs.values[j] = pack(dtype, values[2 * j], values[2 * j + 1]);
    *reinterpret_cast<decltype(pairs)*>(static_cast<uint16_t*>(to) + i) = pairs;
  }
}

}  // namespace lanewise::gpu
