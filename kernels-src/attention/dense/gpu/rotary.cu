// Rotates queries and new keys ahead of an append, in one launch.
#include "attention/dense/rotary.h"

#include "arch/gpu.cuh"

namespace lanewise {
namespace attention {

using namespace gpu;

constexpr int kRotaryWarps = 4;

// A warp takes one head of one token. The queries' rows come before the keys'.
__global__ void __launch_bounds__(kRotaryWarps* kLanes) rotate_new_heads(CacheRotaryParams params) {
  const uint32_t any_row = blockIdx.x * kRotaryWarps + warp_id(), query_rows = params.rows_of(params.q);
  const bool is_query = any_row < query_rows;
  const CacheRotaryParams::Heads heads = is_query ? params.q : params.k;
  const uint32_t row = is_query ? any_row : any_row - query_rows;
  pdl_wait_and_trigger();
  if (row >= static_cast<uint32_t>(params.rows_of(heads))) return;

  uint32_t sequence = row;
  const int head = take_digit(sequence, heads.heads), token = take_digit(sequence, heads.tokens);
  const Floats in{heads.in.data, params.dtype};
  const int64_t from =
      sequence * heads.in.batch_stride + token * heads.in.token_stride + head * heads.in.head_stride;
  const int64_t to = int64_t{row} * params.head_size, angle = params.first_angle(heads, sequence, token);
  LANEWISE_NO_UNROLL
  for (int i = lane_id(); i < params.head_size / 2; i += kLanes) {
    const CacheRotaryParams::Pair pair = params.pair(i);
    float a = load_float(in, from + pair.first), b = load_float(in, from + pair.second);
    if (i < params.angles) {
      const float cos = load_float(params.cos, angle + i), sin = load_float(params.sin, angle + i);
      const float turned = a * cos - b * sin;
      b = b * cos + a * sin;
      a = turned;
    }
    store_float(heads.out, params.dtype, to + pair.first, a);
    store_float(heads.out, params.dtype, to + pair.second, b);
  }
}

}  // namespace attention

Status cache_rotary(const CacheRotaryParams& params, const gpu::Context& context) {
  using namespace attention;
  const int64_t rows = int64_t{params.rows_of(params.q)} + params.rows_of(params.k);
  if (rows == 0) return {};
  return launch<rotate_new_heads>(context, ceil_div(rows, kRotaryWarps), kRotaryWarps * kLanes, 0, params);
}

}  // namespace lanewise
