// How top-k is cut up on the GPU.
#pragma once

#include "arch/vendor.h"
#include "select/params.h"

namespace lanewise::select {

inline constexpr int kQuad = 4;  // Neighbouring columns that a thread loads together.
inline constexpr int kQuadsInFlight = 4;
inline constexpr int kMaxThreads = 1024;
inline constexpr int kOwnBins = 4;  // Of a histogram, to each thread.

struct TopKPlan {
  int group_bits;  // A row is partitioned into groups of 2^group_bits columns. 0 for none.
  int groups;      // Or columns.
  int threads;     // A power of two.
  int room;        // A bound is tight enough once it leaves this many keys.
  int capacity;    // Of a list of keys. The best `room` groups hold a few more candidates than `room`.
};

constexpr TopKPlan choose(const TopKParams& params, const gpu::Device& device) {
  const int64_t k = params.k, columns = params.columns;
  TopKPlan plan{};
  // A block reads the groups' maxima three times and k groups once, so sqrt(3 columns / k) is the best size.
  // A warp finds a group's maximum, and the bound is loose unless most groups are left out.
  for (int bits = 2; columns > 4096 && (1 << bits) <= kQuad * gpu::kLanes; ++bits) {
    if (k << 2 * bits <= 4 * columns && 4 * k << bits <= columns) plan.group_bits = bits;
  }
  plan.groups = ceil_div(params.columns, 1 << plan.group_bits);
  // Each thread repeats the steps between passes, so a few threads with a full batch each are fastest.
  const int each = kQuad * kQuadsInFlight;
  const int own_keys = params.rows > device.processors ? 2 : 1;
  plan.threads = 2 * gpu::kLanes;
  while (plan.threads < lesser(greater(plan.groups / each, params.k / own_keys), kMaxThreads))
    plan.threads *= 2;
  plan.room = params.k + params.k / 8 + 16;
  plan.capacity = params.k + params.k / 3 + 96;
  return plan;
}

}  // namespace lanewise::select
