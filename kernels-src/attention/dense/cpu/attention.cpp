// Attention on the CPU.
#include <numeric>
#include <optional>

#include "arch/cpu/tasks.h"
#include "attention/dense/cpu/backward_plan.h"
#include "attention/dense/cpu/kv_access.h"
#include "attention/dense/cpu/plan.h"
#include "attention/dropout.h"

#define LANEWISE_SIMD_SOURCE "attention/dense/cpu/kernels_simd.h"
#include "arch/cpu/for_each_isa.h"

namespace lanewise {
namespace {

// Sums the copies of dK and dV, in order.
void write_key_gradients(const AttentionBackwardParams& backward, const cpu::KeyGradients& gradients,
                         int64_t batches, const cpu::Context& context) {
  const AttentionParams& params = backward.attention;
  const int size = params.head_size;
  const int64_t grain = cpu::grain_for(gradients.pitch() * gradients.parts);
  context.parallel_for(batches * params.kv_heads * params.keys, grain, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int key = static_cast<int>(i % params.keys),
                head = static_cast<int>(i / params.keys % params.kv_heads);
      const int64_t batch = i / params.keys / params.kv_heads;
      float sums[2 * kMaxHeadSize];
      std::fill_n(sums, 2 * size, 0.0f);
      for (int part = 0; part < gradients.parts; ++part) {
        const float* terms = gradients.at(batch, head, part, key);
        cpu::add_row(context.isa, {terms}, params.scale, size, sums);
        cpu::add_row(context.isa, {terms + size}, 1.0f, size, sums + size);
      }
      cpu::narrow_row(context.isa, sums, size, params.dtype,
                      cpu::address_in(backward.grad_k, params.dtype, batch, key, head));
      cpu::narrow_row(context.isa, sums + size, size, params.dtype,
                      cpu::address_in(backward.grad_v, params.dtype, batch, key, head));
    }
  });
}

// `terms` is shaped as lse.
void write_sink_gradients(const AttentionParams& params, const float* terms, int64_t batches,
                          float* grad_sinks) {
  for (int head = 0; head < params.query_heads; ++head) {
    double sum = 0;
    for (int64_t batch = 0; batch < batches; ++batch) {
      const float* first = terms + (batch * params.query_heads + head) * params.queries;
      sum = std::accumulate(first, first + params.queries, sum);
    }
    grad_sinks[head] = static_cast<float>(sum);
  }
}

void log_tasks(const cpu::AttentionPlan& plan, const cpu::Context& context) {
  size_t decode = 0;
  for (const auto& task : plan.tasks)
    decode += task.tile.rows <= LANEWISE_FOR_ISA(context.isa, kMaxDecodeRows);
  log_choice(context.logged_op, "tasks decode=%zu prefill=%zu merge=%zu", decode, plan.tasks.size() - decode,
             plan.merges.size());
}

}  // namespace

Status attention_forward(const AttentionParams& params, const cpu::Context& context) {
  using cpu::AttentionWorkspace, cpu::PartialRows;
  const auto attend = LANEWISE_FOR_ISA(context.isa, attend);
  const auto finish_rows = LANEWISE_FOR_ISA(context.isa, finish_rows);

  const cpu::RowRuns runs(params);
  const cpu::AttentionPlan plan(params, runs);
  if (context.logged_op) log_tasks(plan, context);
  const int pitch = PartialRows::pitch_for(params.head_size);
  float* waiting = plan.merges.empty() ? nullptr : context.scratch.allocate<float>(plan.partial_rows * pitch);

  cpu::for_each_task_with<AttentionWorkspace>(
      context, plan.tasks.size(), [&](int64_t i, AttentionWorkspace& workspace) {
        auto [tile, keys, partial_row] = plan.tasks[i];
        const AttentionParams own = cpu::params_of(tile);
        tile.params = &own;
        const PartialRows partial{partial_row < 0 ? workspace.partial : waiting + partial_row * pitch,
                                  params.head_size};
        attend(tile, keys, workspace, partial);
        if (partial_row < 0) finish_rows(tile, partial, 1);
      });
  cpu::for_each_task(context, plan.merges.size(), [&](int64_t i, int64_t) {
    auto [tile, partial_row, parts] = plan.merges[i];
    const AttentionParams own = cpu::params_of(tile);
    tile.params = &own;
    finish_rows(tile, {waiting + partial_row * pitch, params.head_size}, parts);
  });
  return {};
}

Status attention_append(const AppendParams& params, const cpu::Context& context) {
  const AttentionParams& attention = params.attention;
  const int64_t head_values = int64_t{attention.batch} * attention.cache.appended * attention.head_size;
  context.parallel_for(
      attention.kv_heads, cpu::grain_for(greater<int64_t>(head_values, 1)), [&](int64_t begin, int64_t end) {
        cpu::append_heads(params, context.isa, static_cast<int>(begin), static_cast<int>(end));
      });
  return {};
}

Status attention_backward(const AttentionBackwardParams& backward, const cpu::Context& context) {
  using cpu::BackwardWorkspace, cpu::kMaxAttentionRows;
  const AttentionParams& params = backward.attention;
  const cpu::RowRuns runs(params);
  const cpu::BackwardPlan plan(params, runs);
  const int64_t batches = plan.batch;

  const int64_t floats = batches * params.kv_heads * plan.parts * params.keys * 2 * params.head_size;
  const cpu::KeyGradients gradients{params, plan.parts,
                                    floats > 0 ? context.scratch.allocate<float>(floats) : nullptr};
  context.parallel_for(floats, cpu::grain_for(1), [&](int64_t begin, int64_t end) {
    std::fill(gradients.data + begin, gradients.data + end, 0.0f);
  });
  const int64_t rows = batches * params.query_heads * params.queries;
  float* sink_terms = backward.grad_sinks && rows > 0 ? context.scratch.allocate<float>(rows) : nullptr;

  cpu::Context workers = context;
  if (plan.shares_keys) workers.threads = 1;
  const auto differentiate_tile = LANEWISE_FOR_ISA(context.isa, differentiate_tile);
  cpu::for_each_task_with<BackwardWorkspace>(
      workers, plan.tasks.size(), [&](int64_t i, BackwardWorkspace& workspace) {
        const auto& [run, head, part] = plan.tasks[i];
        float* key_gradients = gradients.at(run->sequence.batch, head, part, run->sequence.first_key);
        for (int row = part * kMaxAttentionRows; row < run->rows; row += plan.parts * kMaxAttentionRows) {
          const cpu::RowTile tile{&params, run->sequence, head, run->first_row + row,
                                  lesser(kMaxAttentionRows, run->rows - row)};
          differentiate_tile(backward, tile, key_gradients, sink_terms, workspace);
        }
      });

  write_key_gradients(backward, gradients, batches, context);
  if (backward.grad_sinks) write_sink_gradients(params, sink_terms, batches, backward.grad_sinks);
  return {};
}

}  // namespace lanewise
