// Split-KV: merges the partial results of the splits of the keys, in a fixed order.
#include "attention/common/gpu/epilogue.cuh"

namespace lanewise::attention {

using namespace gpu;

constexpr int kMergeBatch = 8;  // Splits for each warp. It loads them all before it knows their shares.
constexpr int kMaxMergeWarps = kMaxSplits / kMergeBatch;
constexpr int kMergeChannels = 4 * kLanes;
constexpr int kMergeWarpBytes = kMergeChannels * sizeof(float);

// A block merges a run of one row's channels. Its warps divide the splits.
template <class T>
__global__ void __launch_bounds__(kMaxMergeWarps* kLanes)
    attention_merge(AttentionParams params, Partials partials, int splits) {
  uint32_t row = blockIdx.x;
  const int first = take_digit(row, ceil_div(params.head_size, kMergeChannels)) * kMergeChannels;
  const int channels = lesser(params.head_size - first, kMergeChannels), warps = blockDim.x / kLanes;
  const int token = row % params.queries, head = row / params.queries % params.query_heads;
  const int batch = row / params.queries / params.query_heads;
  const ExpSum* sums = partials.sums + int64_t{row} * splits;
  const float* outputs = partials.outputs + int64_t{row} * splits * params.head_size + first;
  if (params.sinks.data) prefetch(params.sinks.address(head));
  // Trigger first: this kernel is too short to hide the next one's launch after its own wait.
  pdl_trigger();
  pdl_wait();

  const int own_channel = lesser(4 * lane_id(), channels - 4);
  ExpSum own[kMergeBatch];
  AlignedArray<float, 4> parts[kMergeBatch];
  LANEWISE_UNROLL
  for (int i = 0; i < kMergeBatch; ++i) {
    const int split = warp_id() * kMergeBatch + i;
    own[i] = split < splits ? sums[split] : ExpSum{};
    parts[i] = split < splits ? *reinterpret_cast<const AlignedArray<float, 4>*>(
                                    outputs + split * params.head_size + own_channel)
                              : AlignedArray<float, 4>{};
  }

  ExpSum mine;
  LANEWISE_UNROLL
  for (int split = 0; split < kMaxSplits; split += kLanes)
    mine.add(split + lane_id() < splits ? sums[split + lane_id()] : ExpSum{});
  ExpSum total{reduce_lanes(mine.max, Max{})};
  total.sum = reduce_lanes(mine.sum * fast_exp2(mine.max - total.max), Sum{});
  total.add_sink(params.sinks, head);
  if (params.lse && first == 0 && thread_id() == 0) write_lse(params, row, total);

  AlignedArray<float, 4> merged{};
  LANEWISE_UNROLL
  for (int i = 0; i < 4 * kMergeBatch; ++i) {
    merged.values[i % 4] += own[i / 4].sum * total.share_of(own[i / 4].max) * parts[i / 4].values[i % 4];
  }
  *shared_at<AlignedArray<float, 4>>(warp_id() * kMergeWarpBytes + 4 * own_channel) = merged;
  sync_block();

  ElementOf<T>* out = address_of<ElementOf<T>>(params.out, batch, token, head) + first;
  for (int channel = 2 * thread_id(); channel < channels; channel += 2 * blockDim.x) {
    float even = 0.0f, odd = 0.0f;
    for (int warp = 0; warp < warps; ++warp) {
      const float* part = shared_at<float>(warp * kMergeWarpBytes + 4 * channel);
      even += part[0];
      odd += part[1];
    }
    if constexpr (kIsF32<T>) {
      *reinterpret_cast<AlignedArray<float, 2>*>(out + channel) = {{even, odd}};
    } else {
      *reinterpret_cast<uint32_t*>(out + channel) = pack<T>(even, odd);
    }
  }
}

static int64_t count_rows(const AttentionParams& params) {
  return int64_t{params.tensor_batch()} * params.query_heads * params.queries;
}

Partials allocate_partials(const AttentionParams& params, int splits, const Context& context) {
  if (splits == 1) return {};
  const int64_t parts = count_rows(params) * splits;
  float* outputs = context.scratch.allocate<float>(parts * (params.head_size + 2));
  return {outputs, reinterpret_cast<ExpSum*>(outputs + parts * params.head_size)};
}

Status merge_partials(const AttentionParams& params, Partials partials, int splits, const Context& context) {
  if (splits == 1) return {};
  const int warps = ceil_div(splits, kMergeBatch);
  const int64_t blocks = count_rows(params) * ceil_div(params.head_size, kMergeChannels);
  return with_float_type(params.dtype, [&](auto type) {
    return launch<attention_merge<decltype(type)>>(context, blocks, warps * kLanes, warps * kMergeWarpBytes,
                                                   params, partials, splits);
  });
}

}  // namespace lanewise::attention
