// Shares tasks among the context's threads.
#pragma once

#include <atomic>

#include "arch/context.h"

namespace lanewise::cpu {

// Calls body(task, worker) for each task in [0, count), where worker < min(count, context.threads). Threads
// take the next task as they come free, so uneven tasks and uneven cores still finish together.
template <class Body>
void for_each_task(const Context& context, int64_t count, Body body) {
  const int64_t workers = lesser<int64_t>(count, context.threads);
  std::atomic<int64_t> next{0};
  const auto work = [&](int64_t worker, int64_t) {
    for (int64_t task; (task = next.fetch_add(1, std::memory_order_relaxed)) < count;) body(task, worker);
  };
  if (workers > 1) {
    context.parallel_for(workers, 1, work);
  } else {
    work(0, 1);
  }
}

// The same, as body(task, workspace), where each thread has an uninitialized Workspace of its own.
template <class Workspace, class Body>
void for_each_task_with(const Context& context, int64_t count, Body body) {
  if (count == 0) return;
  Workspace* workspaces = context.scratch.allocate<Workspace>(lesser<int64_t>(count, context.threads));
  for_each_task(context, count, [&](int64_t task, int64_t worker) { body(task, workspaces[worker]); });
}

// The grain of a parallel_for: how many items of `size` elements are worth waking a thread for.
constexpr int64_t grain_for(int64_t size) { return ceil_div(int64_t{1} << 15, size); }

}  // namespace lanewise::cpu
