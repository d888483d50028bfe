#pragma once

#include "arch/types.h"

namespace lanewise::gpu {

// How many ways to split each block's `steps` of work so that the grid finishes soonest, when `slots` blocks
// run at once. A block costs `overhead` steps beyond its share, and splitting at all costs `merge` more.
constexpr int choose_splits(int64_t blocks, int64_t slots, int64_t steps, int max_splits, int overhead,
                            int merge) {
  int best = 1;
  if (blocks >= 2 * slots) return best;
  int64_t best_time = ceil_div(blocks, slots) * (steps + overhead);
  for (int splits = 2; splits <= max_splits && splits <= steps && blocks * splits <= 4 * slots; ++splits) {
    const int64_t time = ceil_div(blocks * splits, slots) * (ceil_div(steps, splits) + overhead) + merge;
    if (time < best_time) {
      best = splits;
      best_time = time;
    }
  }
  return best;
}

}  // namespace lanewise::gpu
