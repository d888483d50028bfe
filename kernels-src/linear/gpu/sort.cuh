// Sorts rows into groups by expert: a counting sort, in one block.
#pragma once

#include "linear/gpu/groups.cuh"

namespace lanewise::linear_gpu {

inline constexpr int kMaxSortThreads = 1024;

inline int sort_shared_bytes(int experts) { return (2 * experts + 2 * gpu::kLanes) * sizeof(int); }

// The order within an expert varies from run to run, but no result depends on it.
__global__ void __launch_bounds__(kMaxSortThreads) sort_rows(Groups groups) {
  using namespace gpu;
  int* counts = shared_at<int>(0);
  int* next_place = counts + groups.experts;
  int* room = next_place + groups.experts;
  for (int expert = thread_id(); expert < groups.experts; expert += blockDim.x) counts[expert] = 0;
  sync_block();
  pdl_wait_and_trigger();
#pragma unroll 4
  for (int row = thread_id(); row < groups.rows; row += blockDim.x) {
    const int64_t id = groups.ids[row];
    if (names_expert(id, groups.experts)) atomicAdd(&counts[id], 1);
  }
  sync_block();

  const int share = ceil_div(groups.experts, static_cast<int>(blockDim.x));
  const int first = thread_id() * share, last = lesser(first + share, groups.experts);
  int own_rows = 0, own_groups = 0;
  for (int expert = first; expert < last; ++expert) {
    own_rows += counts[expert];
    own_groups += ceil_div(counts[expert], groups.capacity);
  }
  int place = sum_before(own_rows, room), index = sum_before(own_groups, room + kLanes);
  for (int expert = first; expert < last; ++expert) {
    next_place[expert] = place;
    for (int done = 0; done < counts[expert]; done += groups.capacity) {
      groups.sorted_groups[index++] = {expert, place + done, lesser(counts[expert] - done, groups.capacity)};
    }
    place += counts[expert];
  }
  if (threadIdx.x == blockDim.x - 1) *groups.sorted_count = index;
  sync_block();

#pragma unroll 4
  for (int row = thread_id(); row < groups.rows; row += blockDim.x) {
    const int64_t id = groups.ids[row];
    if (names_expert(id, groups.experts)) groups.sorted_rows[atomicAdd(&next_place[id], 1)] = row;
  }
}

}  // namespace lanewise::linear_gpu
