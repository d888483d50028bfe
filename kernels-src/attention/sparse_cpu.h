// One task of sparse attention on the CPU: a strip of one query's heads.
#pragma once

#include "attention/cpu_tiles.h"
#include "attention/sparse_params.h"

namespace lanewise::cpu {

struct SparseTask {
  int64_t token;
  int first_head, heads;
};

struct alignas(kCacheLineBytes) SparseWorkspace {
  static constexpr int kPaddedHeadSize =
      round_up(round_up(kMaxSparseHeadSize, kTileRowsMultiple), kBlockValues);

  uint32_t queries[kMaxSparseHeadSize * kMaxStripWidth];
  uint32_t panel[kKeyBlock * kPaddedHeadSize];
  float scores[kKeyBlock * kMaxStripWidth];
  uint32_t weights[kKeyBlock * kMaxStripWidth];
  float max[kMaxStripWidth], sum[kMaxStripWidth];
  float outputs[kPaddedHeadSize * kMaxStripWidth], rows[kMaxStripWidth * kMaxSparseHeadSize];
};

}  // namespace lanewise::cpu
