// RMS norm and rotary embedding on the GPU. When decoding, each costs a launch and one trip to memory.
#include "arch/values.cuh"
#include "tokenwise/params.h"

namespace lanewise {
namespace tokenwise {

using namespace gpu;

constexpr int kNarrowRowsPerBlock = 8, kMaxNormWarps = 16, kRotaryThreads = 128;

template <class T>
LANEWISE_DEVICE F32x8 load_eight(const void* data, int64_t at) {
  return widened<T>(load_global<Vector16>(static_cast<const uint16_t*>(data) + at));
}

template <class T>
LANEWISE_DEVICE void store_eight(void* data, int64_t at, const F32x8& eight) {
  store_floats(data, kIsBF16<T> ? DType::kBF16 : DType::kF16, at, eight.values);
}

template <class T>
LANEWISE_DEVICE F32x8 load_weights(Floats weight, int at) {
  if (!weight.data) return {{1.0f, 1.0f, 1.0f, 1.0f, 1.0f, 1.0f, 1.0f, 1.0f}};
  if (weight.dtype != DType::kF32) return load_eight<T>(weight.data, at);
  const float* values = static_cast<const float*>(weight.data) + at;
  const Vector16 halves[2] = {load_global<Vector16>(values), load_global<Vector16>(values + 4)};
  return bit_cast<F32x8>(halves);
}

// A block takes one row, or gives each of its warps a row if `row_warps` is 1.
template <class T>
__global__ void __launch_bounds__(kMaxNormWarps* kLanes) normalize_rows(RmsNormParams params, int row_warps) {
  const bool is_narrow = row_warps == 1;
  const int64_t row = is_narrow ? int64_t{blockIdx.x} * kNarrowRowsPerBlock + warp_id() : blockIdx.x;
  const int first = (is_narrow ? lane_id() : thread_id()) * kVectorElements;
  const int step = row_warps * kLanes * kVectorElements;
  if (params.weight.data && first < params.width) prefetch(params.weight.address(first));
  pdl_wait_and_trigger();
  if (row >= params.rows) return;

  float squares = 0.0f;
  for (int i = first; i < params.width; i += step) {
    const F32x8 x = load_eight<T>(params.x, row * params.x_stride + i);
    LANEWISE_UNROLL
    for (int j = 0; j < kVectorElements; ++j) squares = fmaf(x.values[j], x.values[j], squares);
  }
  squares = reduce_lanes(squares, Sum{});
  if (!is_narrow) {
    float* warp_sums = shared_at<float>(0);
    if (lane_id() == 0) warp_sums[warp_id()] = squares;
    sync_block();
    squares = reduce_lanes(lane_id() < row_warps ? warp_sums[lane_id()] : 0.0f, Sum{});
  }

  const float scale = rsqrtf(squares / params.width + params.epsilon);
  for (int i = first; i < params.width; i += step) {
    const F32x8 x = load_eight<T>(params.x, row * params.x_stride + i),
                weight = load_weights<T>(params.weight, i);
    store_eight<T>(params.out, row * params.width + i, scaled(x, scale, weight, params.weight_offset));
  }
}

// A thread takes eight channels from each half of one head. `token_blocks` blocks cover a token's heads.
template <class T>
__global__ void __launch_bounds__(kRotaryThreads) rotate_heads(RotaryParams params, uint32_t token_blocks) {
  const int half = params.head_size / 2;
  const uint32_t row = blockIdx.x / token_blocks, head_threads = half / kVectorElements;
  const uint32_t place = blockIdx.x % token_blocks * kRotaryThreads + threadIdx.x;
  const int batch = row / params.tokens, token = row % params.tokens;
  const int any_head = place / head_threads, channel = place % head_threads * kVectorElements;
  const bool is_query = any_head < params.q.heads;
  const RotatedHeads heads = is_query ? params.q : params.k;
  const int head = is_query ? any_head : any_head - params.q.heads;
  pdl_wait_and_trigger();
  if (head >= heads.heads) return;

  const auto load = [&](TokenRows rows, int offset) {
    return load_eight<T>(rows.data, rows.start(batch, token, head) + channel + offset);
  };
  F32x8 low = load(heads.in, 0), high = load(heads.in, half);
  rotate(low, high, load(params.cos, 0), load(params.sin, 0), load(params.cos, params.second_angles),
         load(params.sin, params.second_angles));
  const int64_t at = (int64_t{row} * heads.heads + head) * params.head_size + channel;
  store_eight<T>(heads.out, at, low);
  store_eight<T>(heads.out, at + half, high);
}

}  // namespace tokenwise

Status rms_norm(const RmsNormParams& params, const gpu::Context& context) {
  using namespace tokenwise;
  const int row_warps = lesser(ceil_div(params.width, kLanes * kVectorElements), kMaxNormWarps);
  const int block_rows = row_warps == 1 ? kNarrowRowsPerBlock : 1;
  return with_element_type(params.dtype, [&](auto type) {
    return launch<normalize_rows<decltype(type)>>(context, ceil_div(int64_t{params.rows}, block_rows),
                                                  block_rows * row_warps * kLanes,
                                                  kMaxNormWarps * sizeof(float), params, row_warps);
  });
}

Status rotary(const RotaryParams& params, const gpu::Context& context) {
  using namespace tokenwise;
  const int token_threads = (params.q.heads + params.k.heads) * (params.head_size / 2 / kVectorElements);
  const uint32_t token_blocks = ceil_div(token_threads, kRotaryThreads);
  return with_element_type(params.dtype, [&](auto type) {
    return launch<rotate_heads<decltype(type)>>(context, int64_t{params.batch} * params.tokens * token_blocks,
                                                kRotaryThreads, 0, params, token_blocks);
  });
}

}  // namespace lanewise
