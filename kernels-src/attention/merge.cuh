// Split-K: what each split of the keys leaves behind, and the kernel that merges them in a fixed order.
#pragma once

#include "attention/schedule.cuh"
#include "attention/softmax.cuh"

namespace lanewise::attention {

// Rows are numbered as in the lse: by batch, head, then token.
LANEWISE_DEVICE int64_t row_number(const AttentionParams& params, int batch, Row row) {
  return (int64_t{batch} * params.query_heads + row.head) * params.queries + row.token;
}

struct Partials {
  float* outputs;  // [row, split, head_size], each normalized by its own sum.
  ExpSum* sums;    // [row, split], without the sink.
};

inline constexpr int kMaxMergeWarps = 8;
inline constexpr int kMergeWarpBytes = kMaxHeadSize * sizeof(float);

// A block merges one row. Its warps divide the splits.
template <class T>
__global__ void __launch_bounds__(kMaxMergeWarps* gpu::kLanes)
    attention_merge(AttentionParams params, Partials partials, int splits) {
  using namespace gpu;
  follow_previous_kernel();
  const int warps = blockDim.x / kLanes;
  const int token = blockIdx.x % params.queries, head = blockIdx.x / params.queries % params.query_heads;
  const int batch = blockIdx.x / params.queries / params.query_heads;
  const ExpSum* sums = partials.sums + int64_t{blockIdx.x} * splits;
  const float* outputs = partials.outputs + int64_t{blockIdx.x} * splits * params.head_size;

  ExpSum mine;
  for (int split = lane_id(); split < splits; split += kLanes) mine.add(sums[split]);
  ExpSum total{reduce_lanes(mine.max, Max{})};
  total.sum = reduce_lanes(mine.sum * fast_exp2(mine.max - total.max), Sum{});
  total.add_sink(params.sinks, head);
  if (params.lse && thread_id() == 0) params.lse[blockIdx.x] = total.log2() / kLog2E;

  for (int channel = 4 * lane_id(); channel < params.head_size; channel += 4 * kLanes) {
    float4 merged = make_float4(0.0f, 0.0f, 0.0f, 0.0f);
#pragma unroll 4
    for (int split = warp_id(); split < splits; split += warps) {
      const float weight = sums[split].sum * total.share_of(sums[split].max);
      const float4 part = *reinterpret_cast<const float4*>(outputs + split * params.head_size + channel);
      merged = make_float4(fmaf(weight, part.x, merged.x), fmaf(weight, part.y, merged.y),
                           fmaf(weight, part.z, merged.z), fmaf(weight, part.w, merged.w));
    }
    *shared_at<float4>(warp_id() * kMergeWarpBytes + 4 * channel) = merged;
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
