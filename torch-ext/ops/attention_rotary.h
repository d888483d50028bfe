// The rotary arguments of an append to a cache.
#pragma once

#include "attention/dense/rotary.h"
#include "ops/attention.h"

#pragma GCC visibility push(hidden)
namespace lanewise::binding {

struct RotaryOptions {
  const OptionalTensor &cos, &sin;
  bool interleaved;
};

inline CacheRotaryParams describe_rotary(Call& call, const Argument& q, const AttentionParams& attention,
                                         const RotaryOptions& options) {
  call.check(options.cos && options.sin, options.cos ? "rotary_sin" : "rotary_cos",
             " is None, but rotary needs both rotary_cos and rotary_sin");
  const Argument cos = call.argument("rotary_cos", *options.cos);
  call.check(cos.dims() == 2 && 2 * cos.size(1) <= q.size(3), cos,
             " must have shape [positions, rotary_dim / 2], with rotary_dim at most the head size of ", q);
  const int reach = greater(attention.keys, 1);
  call.check(cos.size(0) >= reach, cos, " must have a row for each of the ", reach,
             " positions that a sequence can reach");

  CacheRotaryParams params{};
  params.dtype = attention.dtype;
  params.batch = attention.batch;
  params.head_size = attention.head_size;
  params.lengths = attention.cache.lengths;
  params.length = attention.keys - attention.cache.appended;
  params.cos = floats(call, "rotary_cos", options.cos, cos.sizes, "[positions, rotary_dim / 2]");
  params.sin = floats(call, "rotary_sin", options.sin, cos.sizes, "rotary_cos.shape");
  params.positions = call.bounded(cos, cos.size(0), "positions", kMaxAttentionTokens);
  params.angles = static_cast<int>(cos.size(1));
  params.interleaved = options.interleaved;
  return params;
}

// Gives rotated copies of q and of the new keys.
inline std::pair<HeadRows, HeadRows> rotate(Call& call, const Argument& q, const Argument& k,
                                            const AttentionParams& attention, const RotaryOptions& options) {
  CacheRotaryParams params = describe_rotary(call, q, attention, options);
  call.check_same_dtype(k, q);
  call.bounded(k, row_count(k), "rows", kMaxAttentionTokens);
  const auto locate = [&](const Argument& rows, bool advances, CacheRotaryParams::Heads& heads) -> HeadRows {
    if (rows.empty()) return {};
    const HeadRows out = output_rows(call.keep(empty_padded(call, rows)), rows);
    heads = {input_rows(call, rows), out.data, static_cast<int>(rows.size(1)), static_cast<int>(rows.size(2)),
             advances};
    return out;
  };
  // As in flash-attn, queries have positions of their own only under a causal mask or a window.
  const HeadRows rotated_q = locate(q, attention.window_left >= 0 || attention.window_right >= 0, params.q);
  const HeadRows rotated_k = locate(k, true, params.k);
  call.launch([&](const auto& context) { return cache_rotary(params, context); });
  return {rotated_q, rotated_k};
}

}  // namespace lanewise::binding
#pragma GCC visibility pop
