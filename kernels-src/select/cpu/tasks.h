// The tasks and workspaces of top-k and of the indexer, on the CPU.
#pragma once

#include "arch/cpu/panels.h"
#include "arch/cpu/rows.h"
#include "select/order.h"
#include "select/params.h"

namespace lanewise::cpu {

struct alignas(kCacheLineBytes) TopKWorkspace {
  // The list is cut back to k keys when it has grown by this many, or by k.
  static constexpr int kLeastGrowth = 64;

  SortKey keys[2 * kMaxTopK + kMaxLanes];
};

// A block of keys, against a run of one sequence's queries.
struct IndexerTask {
  static constexpr int kKeys = 384, kQueries = 32;

  int64_t batch;
  int first_query, first_key;
};

struct alignas(kCacheLineBytes) IndexerWorkspace {
  static_assert(kMaxIndexerHeadSize <= kPanelWords && IndexerTask::kKeys % kTileRowsMultiple == 0);

  uint32_t keys[IndexerTask::kKeys * kPanelPitch];
  uint32_t heads[kMaxIndexerHeadSize * kMaxRegisterTileWidth];
  float dots[IndexerTask::kKeys * kMaxRegisterTileWidth];
  float sums[IndexerTask::kKeys];
};

}  // namespace lanewise::cpu
