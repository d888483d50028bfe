// Wave quantization: how far to split a reduction (split-K, split-KV) so that the grid fills the device.
#pragma once

#include "arch/types.h"

namespace lanewise::gpu {

// Picks the number of splits with the least modelled time. Each of `blocks` has `steps` of main loop, and the
// device runs `slots` blocks at once. A block also pays `overhead` steps, and merging splits costs `merge`
// steps.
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
