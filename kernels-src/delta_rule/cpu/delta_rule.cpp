// The delta rule and its layer on the CPU. With no matrix unit to feed, chunks would only add work, so the
// rule is always recurrent.
#include "arch/cpu/rows.h"
#include "arch/cpu/tasks.h"
#include "delta_rule/net.h"

#define LANEWISE_SIMD_SOURCE "delta_rule/cpu/kernels_simd.h"
#include "arch/cpu/for_each_isa.h"

namespace lanewise {
namespace {

using namespace delta_rule;

void run_rule(const DeltaRuleParams& params, const cpu::Context& context) {
  const auto run = LANEWISE_FOR_ISA(context.isa, run_strip);
  const int columns = LANEWISE_FOR_ISA(context.isa, strip_columns)();
  const int strips = ceil_div(params.value_size, columns), heads = params.value_heads;
  cpu::for_each_task(context, int64_t{params.sequences} * heads * strips, [&](int64_t task, int64_t) {
    run(params, task / strips / heads, task / strips % heads, task % strips * columns);
  });
}

void convolve(const DeltaNetParams& net, const NetBuffers& buffers, const cpu::Context& context) {
  const auto convolve_head = LANEWISE_FOR_ISA(context.isa, convolve_head);
  const int keys = 2 * net.key_heads, heads = keys + net.value_heads;
  cpu::for_each_task(context, int64_t{net.sequences} * heads, [&](int64_t task, int64_t) {
    const int head = task % heads, values_before = greater(head - keys, 0);
    const int first = lesser(head, keys) * net.key_size + values_before * net.value_size;
    convolve_head(net, buffers.convolved, task / heads, first, head < keys ? net.key_size : net.value_size);
  });
}

// Calls body(batch, token, value head) for each.
template <class Body>
void for_each_head(const DeltaNetParams& net, const cpu::Context& context, Body body) {
  const auto run_rows = [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      for (int head = 0; head < net.value_heads; ++head) body(row / net.tokens, row % net.tokens, head);
    }
  };
  context.parallel_for(int64_t{net.sequences} * net.tokens, cpu::grain_for(net.value_heads * net.value_size),
                       run_rows);
}

}  // namespace

Status gated_delta_rule(const DeltaRuleParams& params, const cpu::Context& context) {
  if (params.offsets.data && params.tokens) {
    const int64_t token_size = params.value_heads * params.value_size;
    const auto zero = [&](int begin, int end) {
      std::memset(cpu::element_at(params.out, params.dtype, begin * token_size), 0,
                  (end - begin) * token_size * size_of(params.dtype));
    };
    zero(0, params.offset(0));
    zero(params.offset(params.sequences), params.tokens);
  }
  run_rule(params, context);
  return {};
}

Status delta_net(const DeltaNetParams& params, const cpu::Context& context) {
  DeltaNetParams net = params;
  if (net.place) {
    net.before = net.states_at(net.place[0], net.place[1], *net.length);
    net.after = net.states_at(net.place[0], net.place[1], ~*net.length);
  }
  const NetBuffers buffers = allocate_buffers(net, context.scratch);
  convolve(net, buffers, context);
  for_each_head(net, context, [&](int batch, int token, int head) {
    const auto own = [&](const TokenHeads& heads) {
      return cpu::value_at({heads.data, net.dtype},
                           heads.start(batch, token, head / net.group) + head % net.group);
    };
    const Gates gates =
        gates_of(own(net.a), own(net.b), cpu::value_at(net.a_log, head), cpu::value_at(net.dt_bias, head));
    buffers.g[net.head_index(batch, token, head)] = gates.g;
    buffers.beta[net.head_index(batch, token, head)] = gates.beta;
  });
  run_rule(rule_of(net, buffers), context);
  const auto normalize = LANEWISE_FOR_ISA(context.isa, normalize_head);
  for_each_head(net, context,
                [&](int batch, int token, int head) { normalize(net, buffers.mixed, batch, token, head); });
  return {};
}

}  // namespace lanewise
