// Rotates queries and new keys ahead of an append.
#include "attention/dense/rotary.h"

#include "arch/cpu/tasks.h"
#include "attention/common/cpu/tiles.h"

namespace lanewise {
namespace {

// `index` counts the tokens of all sequences.
void rotate_token(const CacheRotaryParams& params, const CacheRotaryParams::Heads& heads, int64_t index,
                  cpu::Isa isa) {
  const int sequence = static_cast<int>(index / heads.tokens), token = static_cast<int>(index % heads.tokens);
  float cos[kMaxForwardHeadSize / 2], sin[kMaxForwardHeadSize / 2], row[kMaxForwardHeadSize];
  const int64_t angle = params.first_angle(heads, sequence, token);
  cpu::widen_row(isa, {params.cos.address(angle), params.cos.dtype}, params.angles, cos);
  cpu::widen_row(isa, {params.sin.address(angle), params.sin.dtype}, params.angles, sin);
  for (int head = 0; head < heads.heads; ++head) {
    const void* in = cpu::address_in(heads.in, params.dtype, sequence, token, head);
    cpu::widen_row(isa, {in, params.dtype}, params.head_size, row);
    for (int i = 0; i < params.angles; ++i) {
      const auto [first, second] = params.pair(i);
      const float a = row[first], b = row[second];
      row[first] = a * cos[i] - b * sin[i];
      row[second] = b * cos[i] + a * sin[i];
    }
    void* out = cpu::element_at(heads.out, params.dtype, (index * heads.heads + head) * params.head_size);
    cpu::narrow_row(isa, row, params.head_size, params.dtype, out);
  }
}

}  // namespace

Status cache_rotary(const CacheRotaryParams& params, const cpu::Context& context) {
  for (const CacheRotaryParams::Heads* heads : {&params.q, &params.k}) {
    if (params.rows_of(*heads) == 0) continue;
    const int64_t grain = cpu::grain_for(int64_t{heads->heads} * params.head_size);
    context.parallel_for(params.batch * heads->tokens, grain, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) rotate_token(params, *heads, i, context.isa);
    });
  }
  return {};
}

}  // namespace lanewise
