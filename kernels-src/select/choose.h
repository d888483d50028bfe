// How top-k is divided among blocks and threads on the GPU.
#pragma once

#include "arch/vendor.h"
#include "select/params.h"

namespace lanewise::select {

inline constexpr int kQuad = 4;  // Neighbouring columns that a thread loads together.
inline constexpr int kQuadsInFlight = 4;
inline constexpr int kMaxThreads = 1024;
inline constexpr int kOwnBins = 4;  // Histogram bins for each thread.

struct TopKPlan {
  int group_bits;  // A row is partitioned into groups of 2^group_bits columns. 0 for none.
  int groups;      // The number of columns, if there are no groups.
  int threads;     // A power of two.
  int room;        // The radix search stops once at most this many keys pass its bound.
  int capacity;    // Of a list of keys. The best `room` groups may hold a few more than `room` candidates.
};

constexpr TopKPlan choose(const TopKParams& params, const gpu::Device& device) {
  const int64_t k = params.k, columns = params.columns;
  TopKPlan plan{};
  // A block reads the groups' maxima three times and k groups once, so sqrt(3 columns / k) is the best size.
  // A group must fit one warp's loads, and most groups must be left out, or the bound is loose.
  for (int bits = 2; columns > 4096 && (1 << bits) <= kQuad * gpu::kLanes; ++bits) {
    if (k << 2 * bits <= 4 * columns && 4 * k << bits <= columns) plan.group_bits = bits;
  }
  plan.groups = ceil_div(params.columns, 1 << plan.group_bits);
  // Every thread repeats the bookkeeping between passes, so few threads, each fully loaded, are fastest.
  const int each = kQuad * kQuadsInFlight;
  const int own_keys = params.rows > device.sm_count ? 2 : 1;
  plan.threads = 2 * gpu::kLanes;
  while (plan.threads < lesser(greater(plan.groups / each, params.k / own_keys), kMaxThreads))
    plan.threads *= 2;
  plan.room = params.k + params.k / 8 + 16;
  plan.capacity = params.k + params.k / 3 + 96;
  return plan;
}

}  // namespace lanewise::select
