// The rule a token at a time. A decode step is bound by reading and writing the state.
#include "delta_rule/choose.h"
#include "delta_rule/gpu/rule.cuh"
#include "delta_rule/gpu/state_tile.cuh"

namespace lanewise {
namespace delta_rule {

// A block is one strip of one head's state.
template <class T>
__global__ void LANEWISE_BLOCKS_OF(kMaxDeltaKeySize / kTileSide * kLanes, 3)
    run_recurrent(DeltaRuleParams params) {
  uint32_t block = blockIdx.x;
  const int first_column = take_digit(block, ceil_div(params.value_size, kTileSide)) * kTileSide;
  const int head = take_digit(block, params.value_heads), sequence = block, key_head = head / params.group;
  const int64_t start = params.state_start(sequence, head);
  const float* initial = params.initial_state ? params.initial_state + start : nullptr;
  StateTile state(params, first_column, ceil_div(params.key_size, kTileSide), warp_id());
  if (initial) state.prefetch_from(initial);
  if (!params.offsets.data && params.tokens && thread_id() == 0) {
    prefetch(head_at(params.v, sequence, 0, head) + first_column);
    prefetch(params.g.address(params.head_index(sequence, 0, head)));
    prefetch(params.beta.address(params.head_index(sequence, 0, head)));
  }
  if (!params.offsets.data && params.tokens && state.has_rows() && lane_id() < 2)
    prefetch(head_at(lane_id() ? params.q : params.k, sequence, 0, key_head) + state.row);
  pdl_wait_and_trigger();

  state.load(initial);
  const TokenSpan span = params.span(sequence);
  const uint16_t* q = head_at(params.q, span.batch, span.begin, key_head) + state.row;
  const uint16_t* k = head_at(params.k, span.batch, span.begin, key_head) + state.row;
  const uint16_t* v = head_at(params.v, span.batch, span.begin, head) + state.column;
  int64_t index = params.head_index(span.batch, span.begin, head);
  LANEWISE_NO_UNROLL
  for (int step = span.begin; step < span.end; ++step) {
    const Vector16 q_bits = state.has_rows() ? load_global<Vector16>(q) : Vector16{};
    const Vector16 k_bits = state.has_rows() ? load_global<Vector16>(k) : Vector16{};
    const uint64_t v_bits = state.has_columns() ? load_global<uint64_t>(v) : 0;
    const float g = load_gate(params.g, index), beta = load_gate(params.beta, index);
    const float2 low = unpack<T>(static_cast<uint32_t>(v_bits)), high = unpack<T>(v_bits >> 32);
    const Token token{
        widened<T>(q_bits), widened<T>(k_bits), {{low.x, low.y, high.x, high.y}}, expf(g), beta};
    const F32x4 out = state.advance(token, step, params.normalizes, params.scale);
    if (state.row == 0 && state.has_columns())
      store_floats(params.out, kIsBF16<T> ? DType::kBF16 : DType::kF16,
                   index * params.value_size + state.column, out.values);
    q += params.q.token_stride;
    k += params.k.token_stride;
    v += params.v.token_stride;
    index += params.value_heads;
  }
  if (params.final_state) state.store(params.final_state + start);
  zero_stray_tokens<kTileSide>(params, sequence, head, first_column);
}

}  // namespace delta_rule

Status gated_delta_rule(const DeltaRuleParams& params, const gpu::Context& context) {
  using namespace delta_rule;
  if (is_chunked(params)) return launch_chunked(params, context);
  const int64_t blocks =
      int64_t{params.sequences} * params.value_heads * ceil_div(params.value_size, kTileSide);
  const int warps = ceil_div(params.key_size, kTileSide);
  return with_element_type(params.dtype, [&](auto type) {
    return launch<run_recurrent<decltype(type)>>(context, blocks, warps * kLanes,
                                                 warps * StateTile::kWarpBytes, params);
  });
}

}  // namespace lanewise
