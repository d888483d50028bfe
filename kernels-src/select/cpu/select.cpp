// Top-k and the indexer on the CPU.
#include "select/cpu/tasks.h"

#include "arch/cpu/tasks.h"

#define LANEWISE_SIMD_SOURCE "select/cpu/kernels_simd.h"
#include "arch/cpu/for_each_isa.h"

namespace lanewise {
namespace {

// `keys` holds at least the row's best k.
void write_best(const TopKParams& params, int64_t row, SortKey* keys, int count) {
  if (count > params.k) std::nth_element(keys, keys + params.k - 1, keys + count);
  std::sort(keys, keys + params.k);
  const DType dtype = params.x.dtype;
  for (int i = 0; i < params.k; ++i) {
    const int64_t to = row * params.k + i;
    params.indices[to] = index_part(keys[i]);
    std::memcpy(cpu::element_at(params.values, dtype, to),
                cpu::element_at(params.x.data, dtype, row * params.stride + params.indices[to]),
                size_of(dtype));
  }
}

}  // namespace

Status topk(const TopKParams& params, const cpu::Context& context) {
  using cpu::TopKWorkspace, cpu::operator+;
  const auto list_best = LANEWISE_FOR_ISA(context.isa, list_best);
  const int k = params.k;
  // Rows are partitioned only to occupy idle threads, since each part has to find a bound of its own.
  constexpr int kLeastPart = 16 * kMaxTopK;
  const int parts = greater(lesser(context.threads / params.rows, params.columns / kLeastPart), 1);
  if (parts == 1) {
    context.parallel_for(params.rows, cpu::grain_for(params.columns), [&](int64_t begin, int64_t end) {
      TopKWorkspace workspace;
      for (int64_t row = begin; row < end; ++row) {
        list_best(params.x + row * params.stride, 0, params.columns, k, workspace.keys);
        write_best(params, row, workspace.keys, k);
      }
    });
    return {};
  }

  SortKey* survivors = context.scratch.allocate<SortKey>(int64_t{params.rows} * parts * k);
  cpu::for_each_task_with<TopKWorkspace>(
      context, params.rows * parts, [&](int64_t i, TopKWorkspace& workspace) {
        const auto start_of = [&](int64_t part) { return static_cast<int>(part * params.columns / parts); };
        list_best(params.x + i / parts * params.stride, start_of(i % parts), start_of(i % parts + 1), k,
                  workspace.keys);
        std::copy_n(workspace.keys, k, survivors + i * k);
      });
  cpu::for_each_task(context, params.rows, [&](int64_t row, int64_t) {
    write_best(params, row, survivors + row * parts * k, parts * k);
  });
  return {};
}

Status indexer_scores(const IndexerParams& params, const cpu::Context& context) {
  using cpu::IndexerTask, cpu::IndexerWorkspace;
  const auto score_keys = LANEWISE_FOR_ISA(context.isa, score_keys);
  const int64_t blocks = ceil_div(params.keys, IndexerTask::kKeys);
  const int64_t runs = ceil_div(params.queries, IndexerTask::kQueries);
  cpu::for_each_task_with<IndexerWorkspace>(
      context, params.batch * runs * blocks, [&](int64_t i, IndexerWorkspace& workspace) {
        const IndexerTask task{i / blocks / runs, static_cast<int>(i / blocks % runs) * IndexerTask::kQueries,
                               static_cast<int>(i % blocks) * IndexerTask::kKeys};
        score_keys(params, task, workspace);
      });
  return {};
}

}  // namespace lanewise
