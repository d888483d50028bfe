// Groups: runs of rows that share an expert, and so share one read of its weights.
#pragma once

#include "arch/gpu.cuh"
#include "linear/choose.h"

namespace lanewise::linear_gpu {

struct Group {
  int expert, first, count;
};

LANEWISE_DEVICE bool names_expert(int64_t id, int experts) { return id >= 0 && id < experts; }

// Rows are grouped in one of three ways: in consecutive runs when there are no expert ids, one row to a
// group, or as sort_rows has listed them. A row's result never depends on its place in a group.
struct Groups {
  int rows, capacity, experts;
  int max_count;
  Indices ids;
  // Set when sorted. Rows with no expert are left out.
  int* sorted_count;
  Group* sorted_groups;
  int* sorted_rows;

  LANEWISE_DEVICE int count() const { return sorted_count ? *sorted_count : max_count; }

  // A group may be empty.
  LANEWISE_DEVICE Group operator[](int index) const {
    if (sorted_count) return sorted_groups[index];
    if (!ids.data) return {0, index * capacity, lesser(capacity, rows - index * capacity)};
    const int64_t id = ids[index];
    return {static_cast<int>(id), index, names_expert(id, experts)};
  }

  // A member past the group's count gives the last row again, so that loads need no bounds check.
  LANEWISE_DEVICE int row(Group group, int member) const {
    const int place = group.first + lesser(member, group.count - 1);
    return sorted_count ? sorted_rows[place] : place;
  }
};

}  // namespace lanewise::linear_gpu
