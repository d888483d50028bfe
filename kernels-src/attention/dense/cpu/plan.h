// Cuts attention into tasks. The cuts depend on shapes alone, so the thread count changes no result.
#pragma once

#include <vector>

#include "attention/common/cpu/tiles.h"

namespace lanewise::cpu {

// Each row's partial result over some keys: the sum of exp(score - max) * value, padded to whole blocks, then
// the max, then the sum of exp(score - max).
struct PartialRows {
  float* data;
  int head_size;

  static constexpr int pitch_for(int head_size) { return round_up(head_size, kBlockValues) + kMaxLanes; }

  int pitch() const { return pitch_for(head_size); }
  float* values(int64_t row) const { return data + row * pitch(); }
  float& max(int64_t row) const { return values(row + 1)[-2]; }
  float& sum(int64_t row) const { return values(row + 1)[-1]; }
};

struct AttentionPlan {
  struct Task {
    RowTile tile;
    KeyRange keys;
    int64_t partial_row;  // Where its result waits to be merged, or -1 if it has all of its tile's keys.
  };

  struct Merge {
    RowTile tile;
    int64_t partial_row;
    int parts;
  };

  std::vector<Task> tasks;
  std::vector<Merge> merges;
  int64_t partial_rows = 0;

  AttentionPlan(const AttentionParams& params, const RowRuns& runs) {
    for (const RowRun& run : runs) {
      if (run.rows <= kMaxAttentionRows) {
        add_split({&params, run.sequence, 0, run.first_row, run.rows});
      } else {
        add_tiles(params, run);
      }
    }
  }

 private:
  void add_tiles(const AttentionParams& params, const RowRun& run) {
    for (int head = 0; head < params.kv_heads; ++head) {
      // Last rows first: under a causal mask they take longest.
      for (int row = (run.rows - 1) / kMaxAttentionRows * kMaxAttentionRows; row >= 0;
           row -= kMaxAttentionRows) {
        const RowTile tile{&params, run.sequence, head, run.first_row + row,
                           lesser(kMaxAttentionRows, run.rows - row)};
        tasks.push_back({tile, tile.keys(), -1});
      }
    }
  }

  // Split-KV: one tile for each KV head may not occupy every thread, so its keys are split too.
  void add_split(RowTile tile) {
    constexpr int kMinKeys = 512, kMinKeysPerRow = 16, kMaxParts = 64;
    const KeyRange keys = tile.keys();
    const int count = keys.end - keys.begin, heads = tile.params->kv_heads;
    const int splits = tile.params->splits;
    const int wanted = splits > 0 ? ceil_div(count, lesser(splits, kMaxParts))
                                  : greater(kMinKeys, kMinKeysPerRow * tile.rows);
    const int size = round_up(greater(wanted, count / kMaxParts + 1), kKeyBlock);
    const int parts = greater(ceil_div(count, size), 1);
    // Heads vary fastest, because those of one key are usually neighbours in memory.
    for (int part = 0; part < parts; ++part) {
      const int begin = keys.begin + part * size;
      for (tile.kv_head = 0; tile.kv_head < heads; ++tile.kv_head) {
        const int64_t partial_row =
            parts == 1 ? -1 : partial_rows + (int64_t{tile.kv_head} * parts + part) * tile.rows;
        tasks.push_back({tile, {begin, lesser(begin + size, keys.end)}, partial_row});
        if (parts > 1 && part == 0) merges.push_back({tile, partial_row, parts});
      }
    }
    if (parts > 1) partial_rows += int64_t{heads} * parts * tile.rows;
  }
};

inline constexpr int kKeyPanelSize = kKeyBlock * kPanelPitch;

struct alignas(kCacheLineBytes) AttentionWorkspace {
  static constexpr int kPaddedHeadSize = round_up(kMaxForwardHeadSize, kTileRowsMultiple);
  static constexpr int kKeyPanels = ceil_div(kMaxForwardHeadSize, kPanelWords);

  uint32_t queries[kMaxAttentionRows * kMaxForwardHeadSize];
  uint32_t keys[kKeyPanels * kKeyPanelSize];
  uint32_t values[kKeyBlock * round_up(kPaddedHeadSize, kBlockValues)];
  float scores[kKeyBlock * kMaxRegisterTileWidth], biases[kKeyBlock * kMaxRegisterTileWidth];
  uint32_t probs[kKeyBlock * kMaxRegisterTileWidth];
  float outputs[kMaxAttentionRows * kPaddedHeadSize];
  float partial[kMaxAttentionRows * PartialRows::pitch_for(kMaxForwardHeadSize)];
};

}  // namespace lanewise::cpu
