// Split-K: merges what each split of the keys left behind, in a fixed order.
#pragma once

#include "attention/output.cuh"
#include "attention/sparse_params.h"

namespace lanewise::attention {

inline constexpr int kMergeBatch = 8;  // Splits to a warp. It loads them all before it knows their weights.
inline constexpr int kMaxMergeWarps = kMaxSplits / kMergeBatch;
inline constexpr int kMergeWarpBytes = kMaxSparseHeadSize * sizeof(float);

// A block merges one row. Its warps divide the splits.
template <class T>
__global__ void __launch_bounds__(kMaxMergeWarps* gpu::kLanes)
    attention_merge(AttentionParams params, Partials partials, int splits) {
  using namespace gpu;
  // This kernel is too short to hide the next one's start.
  let_next_kernel_start();
  wait_for_previous_kernel();
  const int warps = blockDim.x / kLanes;
  const int token = blockIdx.x % params.queries, head = blockIdx.x / params.queries % params.query_heads;
  const int batch = blockIdx.x / params.queries / params.query_heads;
  const ExpSum* sums = partials.sums + int64_t{blockIdx.x} * splits;
  const float* outputs = partials.outputs + int64_t{blockIdx.x} * splits * params.head_size;

  for (int first = 0; first < params.head_size; first += 4 * kLanes) {
    const int channel = lesser(first + 4 * lane_id(), params.head_size - 4);
    ExpSum own[kMergeBatch];
    Run<float, 4> parts[kMergeBatch];
    LANEWISE_UNROLL
    for (int i = 0; i < kMergeBatch; ++i) {
      const int split = warp_id() * kMergeBatch + i;
      own[i] = split < splits ? sums[split] : ExpSum{};
      parts[i] = split < splits
                     ? *reinterpret_cast<const Run<float, 4>*>(outputs + split * params.head_size + channel)
                     : Run<float, 4>{};
    }

    ExpSum mine;
    LANEWISE_UNROLL
    for (int split = 0; split < kMaxSplits; split += kLanes)
      mine.add(split + lane_id() < splits ? sums[split + lane_id()] : ExpSum{});
    ExpSum total{reduce_lanes(mine.max, Max{})};
    total.sum = reduce_lanes(mine.sum * fast_exp2(mine.max - total.max), Sum{});
    total.add_sink(params.sinks, head);
    if (params.lse && thread_id() == 0) params.lse[blockIdx.x] = total.log2() / kLog2E;

    Run<float, 4> merged{};
    LANEWISE_UNROLL
    for (int i = 0; i < 4 * kMergeBatch; ++i) {
      merged.values[i % 4] += own[i / 4].sum * total.share_of(own[i / 4].max) * parts[i / 4].values[i % 4];
    }
    *shared_at<Run<float, 4>>(warp_id() * kMergeWarpBytes + 4 * channel) = merged;
  }
  sync_block();

  uint16_t* out = address_of(params.out, batch, token, head);
  for (int channel = 2 * thread_id(); channel < params.head_size; channel += 2 * blockDim.x) {
    float first = 0.0f, second = 0.0f;
    for (int warp = 0; warp < warps; ++warp) {
      const float* part = shared_at<float>(warp * kMergeWarpBytes + 4 * channel);
      first += part[0];
      second += part[1];
    }
    *reinterpret_cast<uint32_t*>(out + channel) = pack<T>(first, second);
  }
}

}  // namespace lanewise::attention
