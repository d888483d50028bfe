// One task of sparse attention on the CPU: as many of one query's heads as a register tile is wide.
#pragma once

#include "attention/common/cpu/tiles.h"
#include "attention/sparse/params.h"

namespace lanewise::cpu {

struct SparseTask {
  int64_t token;
  int first_head, heads;
};

struct alignas(kCacheLineBytes) SparseWorkspace {
  static constexpr int kPaddedHeadSize =
      round_up(round_up(kMaxSparseHeadSize, kTileRowsMultiple), kBlockValues);

  uint32_t queries[kMaxSparseHeadSize * kMaxRegisterTileWidth];
  uint32_t panel[kKeyBlock * kPaddedHeadSize];
  float scores[kKeyBlock * kMaxRegisterTileWidth];
  uint32_t probs[kKeyBlock * kMaxRegisterTileWidth];
  float max[kMaxRegisterTileWidth], sum[kMaxRegisterTileWidth];
  float outputs[kPaddedHeadSize * kMaxRegisterTileWidth], rows[kMaxRegisterTileWidth * kMaxSparseHeadSize];
};

}  // namespace lanewise::cpu
