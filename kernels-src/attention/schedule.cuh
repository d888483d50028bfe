// Which rows and keys a block has, and which keys each row may see.
#pragma once

#include "arch/gpu.cuh"
#include "attention/params.h"

namespace lanewise::attention {

struct Range {
  int begin, end;

  LANEWISE_DEVICE int size() const { return end - begin; }
};

struct Grid {
  int row_tiles, splits;
  int group;  // Query heads to a KV head.
};

struct Row {
  int token, head;
};

class BlockWork {
 public:
  int batch, kv_head, split;
  int rows;    // In this block; none means that it has nothing to do.
  Range keys;  // Tokens that some row sees, cut down to this split.

  LANEWISE_DEVICE BlockWork(const AttentionParams& params, Grid grid, int tile_rows, int tile_keys)
      : params_(params), group_(grid.group) {
    uint32_t block = blockIdx.x;
    kv_head = take(block, params.kv_heads);
    split = take(block, grid.splits);
    // Late causal tiles are the longest, so they start first.
    int tile = grid.row_tiles - 1 - take(block, grid.row_tiles);
    batch = block;
    Range queries{0, params.queries};
    keys = {0, params.keys};
    if (params.query_offsets.data) tile = find_sequence(tile, tile_rows, queries);

    const int64_t first_row = int64_t{tile} * tile_rows;
    rows =
        tile < 0 ? 0 : static_cast<int>(clamped<int64_t>(queries.size() * group_ - first_row, 0, tile_rows));
    if (rows == 0) return;
    first_row_ = queries.begin * group_ + static_cast<int>(first_row);
    // Windows align at the bottom right: the last query sits on the last key.
    diagonal_ = keys.end - queries.end;

    const Range first = visible_keys(0), last = visible_keys(rows - 1);
    seen_by_all_ = {last.begin, first.end};
    const int share = round_up(ceil_div(last.end - first.begin, grid.splits), tile_keys);
    keys.begin = lesser(first.begin + split * share, last.end);
    keys.end = keys.begin + lesser(share, last.end - keys.begin);
  }

  // `row` counts from the block's first.
  LANEWISE_DEVICE Row locate(int row) const {
    uint32_t index = first_row_ + row;
    const int head = take(index, group_);
    return {static_cast<int>(index), kv_head * group_ + head};
  }

  // Those of `keys` that the row sees.
  LANEWISE_DEVICE Range visible_keys(int row) const {
    const int64_t position = locate(row).token + diagonal_;
    const auto within = [&](int64_t key) {
      return static_cast<int>(clamped<int64_t>(key, keys.begin, keys.end));
    };
    return {params_.window_left < 0 ? keys.begin : within(position - params_.window_left),
            params_.window_right < 0 ? keys.end : within(position + params_.window_right + 1)};
  }

  LANEWISE_DEVICE bool needs_mask(int first_key, int count) const {
    return first_key < seen_by_all_.begin || first_key + count > seen_by_all_.end;
  }

 private:
  // Splits the lowest digit, in base `radix`, off `index`.
  LANEWISE_DEVICE static int take(uint32_t& index, uint32_t radix) {
    const uint32_t digit = index % radix;
    index /= radix;
    return digit;
  }

  // Sequence 0 is the rows before the first offset, and sequence batch + 1 those after the last.
  LANEWISE_DEVICE int start_of(int sequence, Indices offsets, int tokens) const {
    if (sequence == 0) return 0;
    if (sequence > params_.batch + 1) return tokens;
    return static_cast<int>(clamped<int64_t>(offsets[sequence - 1], 0, tokens));
  }

  // Sequence s owns the tiles from start_of(s) * group / tile_rows + s, which leaves room for its part tile
  // and needs no prefix sum. Narrows the queries and keys to it, and returns the tile's number within its
  // sequence.
  LANEWISE_DEVICE int find_sequence(int tile, int tile_rows, Range& queries) {
    const auto first_tile = [&](int s) {
      return start_of(s, params_.query_offsets, params_.queries) * group_ / tile_rows + s;
    };
    int low = 0;
    for (int high = params_.batch + 1; low < high;) {
      const int middle = low + (high - low + 1) / 2;
      if (first_tile(middle) <= tile) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    const auto range_of = [&](Indices offsets, int tokens) {
      const int begin = start_of(low, offsets, tokens);
      return Range{begin, greater(begin, start_of(low + 1, offsets, tokens))};
    };
    queries = range_of(params_.query_offsets, params_.queries);
    keys = low == 0 || low > params_.batch ? Range{0, 0} : range_of(params_.key_offsets, params_.keys);
    return tile - first_tile(low);
  }

  const AttentionParams& params_;
  int group_, first_row_, diagonal_;
  Range seen_by_all_;
};

LANEWISE_DEVICE uint16_t* address_of(const HeadRows& tensor, int batch, int token, int head) {
  return static_cast<uint16_t*>(tensor.data) + batch * tensor.batch_stride + token * tensor.token_stride +
         head * tensor.head_stride;
}

}  // namespace lanewise::attention
