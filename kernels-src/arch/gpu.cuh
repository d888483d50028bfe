// The GPU arch layer. Each vendor's folder defines the same names; docs/architecture.md lists them.
#pragma once

#if defined(__HIP__)
#include "arch/rdna3/lanes.cuh"
#include "arch/rdna3/mxfp4.cuh"
#include "arch/rdna3/q4_0.cuh"
#include "arch/rdna3/runtime.cuh"
#include "arch/rdna3/slice.cuh"
#include "arch/rdna3/tiles.cuh"
#else
#include "arch/nvidia/lanes.cuh"
#include "arch/nvidia/mxfp4.cuh"
#include "arch/nvidia/q4_0.cuh"
#include "arch/nvidia/runtime.cuh"
#include "arch/nvidia/slice.cuh"
#include "arch/nvidia/tiles.cuh"
#endif

namespace lanewise::gpu {

// Every kernel calls this before it reads what an earlier kernel wrote, or writes anything.
LANEWISE_DEVICE void follow_previous_kernel() {
  wait_for_previous_kernel();
  let_next_kernel_start();
}

// What is read before follow_previous_kernel is a guess. It may start loads early, but no result rests on it.
enum class Reading { kSettled, kGuess };

// A guess passes L1 by, where a later load would find it.
template <Reading kReading, class Integer>
LANEWISE_DEVICE Integer read(const Integer* from) {
  if constexpr (kReading == Reading::kGuess) return *static_cast<const volatile Integer*>(from);
  return *from;
}

template <Reading kReading>
LANEWISE_DEVICE int64_t read_index(Indices indices, int64_t i) {
  return indices.is_int64 ? read<kReading>(static_cast<const int64_t*>(indices.data) + i)
                          : read<kReading>(static_cast<const int32_t*>(indices.data) + i);
}

LANEWISE_DEVICE float fast_exp(float x) { return fast_exp2(x * kLog2E); }
LANEWISE_DEVICE float fast_sigmoid(float x) { return fast_reciprocal(1.0f + fast_exp(-x)); }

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

// Thread 0 gets the sum. Uses the first float of shared memory for each warp.
template <int kThreads>
LANEWISE_DEVICE float sum_over_block(float value) {
  float* warp_sums = shared_at<float>(0);
  value = reduce_lanes(value, Sum{});
  if (lane_id() == 0) warp_sums[warp_id()] = value;
  sync_block();
  for (int warp = 1; warp < kThreads / kLanes; ++warp) value += warp_sums[warp];
  return value;
}

// The sum of `value` over the block's earlier threads. `room` is shared, and holds a value for each warp.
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

// Values that are loaded and stored together.
template <class Value, int kCount>
struct alignas(lesser<int>(sizeof(Value) * kCount, kPieceBytes)) Run {
  Value values[kCount];
};

// `i` must be a multiple of kCount.
template <int kCount>
LANEWISE_DEVICE void store_floats(void* to, DType dtype, int64_t i, const float (&values)[kCount]) {
  if constexpr (kCount == 1) {
    store_float(to, dtype, i, values[0]);
  } else if (dtype == DType::kF32) {
    *reinterpret_cast<Run<float, kCount>*>(static_cast<float*>(to) + i) =
        bit_cast<Run<float, kCount>>(values);
  } else {
    Run<uint32_t, kCount / 2> pairs;
    LANEWISE_UNROLL
    for (int j = 0; j < kCount / 2; ++j) pairs.values[j] = pack(dtype, values[2 * j], values[2 * j + 1]);
    *reinterpret_cast<decltype(pairs)*>(static_cast<uint16_t*>(to) + i) = pairs;
  }
}

}  // namespace lanewise::gpu
