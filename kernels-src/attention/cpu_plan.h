// Cuts attention into tasks. The cuts depend on shapes alone, so the thread count changes no result.
#pragma once

#include <vector>

#include "arch/cpu/panels.h"
#include "arch/cpu/rows.h"
#include "attention/params.h"

namespace lanewise::cpu {

// A row is one query in one head. A tile's rows share a KV head, so they share each read of K and V.
inline constexpr int kMaxAttentionRows = 256;
inline constexpr int kKeyBlock = 96;  // Whole register tiles, and whole vectors of pairs.

struct KeyRange {
  int begin, end;
};

struct Sequence {
  int batch;                   // 0 when packed.
  int first_query, first_key;  // 0 unless packed.
  int queries, keys;
};

// Row i is query i / group of the sequence, in head i % group of those that share the KV head.
struct RowTile {
  const AttentionParams* params;
  Sequence sequence;
  int kv_head, first_row, rows;

  int group() const { return params->query_heads / params->kv_heads; }
  int query_of(int row) const { return (first_row + row) / group(); }
  int head_of(int row) const { return kv_head * group() + (first_row + row) % group(); }

  // Both ends grow with the row, and the ranges of neighbouring queries leave no gap.
  KeyRange keys_of(int row) const {
    const int64_t keys = sequence.keys, position = query_of(row) + keys - sequence.queries;
    const int64_t begin = params->window_left < 0 ? 0 : position - params->window_left;
    const int64_t end = params->window_right < 0 ? keys : position + params->window_right + 1;
    return {static_cast<int>(clamped<int64_t>(begin, 0, keys)),
            static_cast<int>(clamped<int64_t>(end, 0, keys))};
  }

  void* row_in(const HeadRows& tensor, int row) const {
    return address(tensor, sequence.first_query + query_of(row), head_of(row));
  }

  const uint8_t* first_key_in(const HeadRows& tensor) const {
    return static_cast<const uint8_t*>(address(tensor, sequence.first_key, kv_head));
  }

  float* lse_of(int row) const {
    const int64_t head = int64_t{sequence.batch} * params->query_heads + head_of(row);
    return params->lse + head * params->queries + sequence.first_query + query_of(row);
  }

 private:
  void* address(const HeadRows& tensor, int token, int head) const {
    const int64_t at =
        sequence.batch * tensor.batch_stride + token * tensor.token_stride + head * tensor.head_stride;
    return element_at(tensor.data, params->dtype, at);
  }
};

// A row's result over some keys: the sum of exp(score - max) * value, padded to whole blocks, then the max,
// then the sum of exp(score - max).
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

  explicit AttentionPlan(const AttentionParams& params) {
    if (params.query_offsets.data) {
      add_packed(params);
    } else {
      for (int b = 0; b < params.batch; ++b)
        add_queries(params, {b, 0, 0, params.queries, params.keys}, 0, params.queries);
    }
  }

 private:
  // Offsets that fall and rise again make sequences overlap. A query goes to the first that claims it.
  void add_packed(const AttentionParams& params) {
    std::vector<char> claimed(params.queries);
    const auto claim = [&](const Sequence& sequence) {
      char* taken = claimed.data() + sequence.first_query;
      for (int begin = 0, end; begin < sequence.queries; begin = end + 1) {
        for (end = begin; end < sequence.queries && !taken[end];) taken[end++] = true;
        if (begin < end) add_queries(params, sequence, begin, end);
      }
    };
    const auto offset = [](Indices offsets, int i, int size) {
      return static_cast<int>(clamped<int64_t>(offsets[i], 0, size));
    };
    for (int b = 0; b < params.batch; ++b) {
      const int query = offset(params.query_offsets, b, params.queries),
                key = offset(params.key_offsets, b, params.keys);
      claim({0, query, key, greater(offset(params.query_offsets, b + 1, params.queries) - query, 0),
             greater(offset(params.key_offsets, b + 1, params.keys) - key, 0)});
    }
    claim({0, 0, 0, params.queries, 0});
  }

  void add_queries(const AttentionParams& params, const Sequence& sequence, int begin, int end) {
    const int group = params.query_heads / params.kv_heads, first = begin * group,
              rows = (end - begin) * group;
    if (rows <= kMaxAttentionRows) return add_split({&params, sequence, 0, first, rows});
    for (int head = 0; head < params.kv_heads; ++head) {
      // Last rows first: under a causal mask they take longest.
      for (int row = (rows - 1) / kMaxAttentionRows * kMaxAttentionRows; row >= 0; row -= kMaxAttentionRows) {
        const RowTile tile{&params, sequence, head, first + row, lesser(kMaxAttentionRows, rows - row)};
        tasks.push_back({tile, keys_of(tile), -1});
      }
    }
  }

  // One tile for each KV head may not fill the machine, so its keys are split too.
  void add_split(RowTile tile) {
    constexpr int kMinKeys = 512, kMinKeysPerRow = 16, kMaxParts = 64;
    const KeyRange keys = keys_of(tile);
    const int count = keys.end - keys.begin, heads = tile.params->kv_heads;
    const int size = round_up(
        greater(greater(kMinKeys, kMinKeysPerRow * tile.rows), ceil_div(count, kMaxParts)), kKeyBlock);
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

  static KeyRange keys_of(const RowTile& tile) {
    return {tile.keys_of(0).begin, tile.keys_of(tile.rows - 1).end};
  }
};

struct alignas(kCacheLineBytes) AttentionWorkspace {
  static constexpr int kPaddedHeadSize = round_up(kMaxHeadSize, kTileRowsMultiple);
  static_assert(kMaxHeadSize <= kPanelWords);

  uint32_t queries[kMaxAttentionRows * kMaxHeadSize];
  uint32_t keys[kKeyBlock * kPanelPitch], values[kKeyBlock * round_up(kPaddedHeadSize, kBlockValues)];
  float scores[kKeyBlock * kMaxStripWidth];
  uint32_t weights[kKeyBlock * kMaxStripWidth];
  float outputs[kMaxAttentionRows * kPaddedHeadSize];
  float partial[kMaxAttentionRows * PartialRows::pitch_for(kMaxHeadSize)];
};

}  // namespace lanewise::cpu
