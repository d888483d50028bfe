// What the two forms of the rule share.
#pragma once

#include "arch/gpu.cuh"
#include "delta_rule/params.h"

namespace lanewise::delta_rule {

using namespace gpu;

Status launch_chunked(const DeltaRuleParams& params, const Context& context);

LANEWISE_DEVICE const uint16_t* head_at(const TokenHeads& heads, int batch, int token, int head) {
  return static_cast<const uint16_t*>(heads.data) + heads.start(batch, token, head);
}

// `load_float` with no branch, which would make each of several loads wait for the one before.
LANEWISE_DEVICE float load_gate(Floats from, int64_t i) {
  const uint16_t* halves = static_cast<const uint16_t*>(from.address(i));
  const uint32_t low = halves[0], high = halves[from.dtype == DType::kF32];
  const float wide = bit_cast<float>(high << 16 | (from.dtype == DType::kF32 ? low : 0));
  return from.dtype == DType::kF16 ? unpack<F16>(low).x : wide;
}

// Packed tokens before the first sequence, or after the last, give zeros. The blocks of those two sequences
// write them, each for its own kColumns from `first_column`.
template <int kColumns>
LANEWISE_DEVICE void zero_stray_tokens(const DeltaRuleParams& params, int sequence, int head,
                                       int first_column) {
  constexpr int kAcross = kColumns / kVectorElements;
  const int column = first_column + thread_id() % kAcross * kVectorElements;
  if (!params.offsets.data || column >= params.value_size) return;
  const auto zero = [&](int begin, int end) {
    LANEWISE_NO_UNROLL
    for (int token = begin + thread_id() / kAcross; token < end; token += blockDim.x / kAcross) {
      const int64_t at = params.head_index(0, token, head) * params.value_size + column;
      store_global(static_cast<uint16_t*>(params.out) + at, Vector16{});
    }
  };
  if (sequence == 0) zero(0, params.offset(0));
  if (sequence == params.sequences - 1) zero(params.offset(params.sequences), params.tokens);
}

}  // namespace lanewise::delta_rule
