// Which query rows or keys a block owns, and which of the other side each may see by position.
//
// The score matrix has two sides: query rows and keys. A row's index is token * gqa_group plus its head's
// place in the GQA group, and a key's index is its token. In the forward pass a block owns rows, and loops
// over keys. The backward pass has one launch of each kind.
#pragma once

#include "arch/gpu.cuh"
#include "attention/params.h"

namespace lanewise::attention {

struct alignas(8) Range {
  int begin, end;

  LANEWISE_DEVICE int size() const { return end - begin; }
};

struct Grid {
  int tiles, splits;
  int gqa_group;  // Query heads to a KV head.
  // [batch, tokens]: no token of a token's document lies outside its range. Null without documents.
  const Range* documents = nullptr;
};

struct Row {
  int token, head;
};

enum class Side { kRows, kKeys };

template <Side kOwn, gpu::Reading kReading = gpu::Reading::kAfterWait>
class BlockWork {
 public:
  static constexpr bool kOwnsRows = kOwn == Side::kRows;

  int batch, kv_head, split;
  int sequence;      // The same as `batch`, unless sequences are packed.
  int first, owned;  // The block owns `owned` rows or keys from `first`. With none, it has nothing to do.
  Range others;      // The part of the other side that any of them sees, within this split.

  LANEWISE_DEVICE BlockWork(const AttentionParams& params, const Grid& grid, int tile_size, int step_size,
                            uint32_t block = blockIdx.x)
      : params_(params), gqa_group_(grid.gqa_group), documents_(grid.documents) {
    kv_head = take_digit(block, params.kv_heads);
    split = take_digit(block, grid.splits);
    int tile = take_digit(block, grid.tiles);
    // Under a causal mask late rows and early keys have the most work, so they start first.
    if (kOwnsRows) tile = grid.tiles - 1 - tile;
    sequence = batch = block;

    Range queries{0, params.queries}, keys{0, params.cache.lengths.data ? cached_keys() : params.keys};
    if (kOwnsRows && params.cache.starts.data) keys.begin = first_cached_key(keys.end);
    if (params.query_offsets.data) tile = find_sequence(tile, tile_size, queries, keys);
    const Range rows{queries.begin * gqa_group_, queries.end * gqa_group_}, own = kOwnsRows ? rows : keys;
    const int64_t skipped = int64_t{tile} * tile_size;
    owned = tile < 0 ? 0 : static_cast<int>(clamped<int64_t>(own.size() - skipped, 0, tile_size));
    if (owned == 0) return;
    first = own.begin + static_cast<int>(skipped);
    others = kOwnsRows ? keys : rows;
    // Windows align at the bottom right: the last query sits on the last key.
    diagonal_ = keys.end - queries.end;

    const Range earliest = visible(0), latest = visible(owned - 1);
    seen_by_all_ = {latest.begin, earliest.end};
    const int share = round_up(ceil_div(latest.end - earliest.begin, grid.splits), step_size);
    others.begin = lesser(earliest.begin + split * share, latest.end);
    others.end = others.begin + lesser(share, latest.end - others.begin);
  }

  LANEWISE_DEVICE Row row_at(uint32_t index) const {
    const int member = take_digit(index, gqa_group_);
    return {static_cast<int>(index), kv_head * gqa_group_ + member};
  }

  // Query token t sits on key t + diagonal().
  LANEWISE_DEVICE int diagonal() const { return diagonal_; }

  // The tokens of a run of rows.
  LANEWISE_DEVICE Range tokens_of(Range rows) const {
    return {row_at(rows.begin).token, row_at(rows.end - 1).token + 1};
  }

  // The index of the row or key that the block holds at `tile_row`, clamped to its last.
  LANEWISE_DEVICE int own(int tile_row) const { return first + lesser(tile_row, owned - 1); }

  // The part of `others` that the row or key at `tile_row` sees.
  LANEWISE_DEVICE Range visible(int tile_row) const {
    const int64_t position = kOwnsRows ? row_at(own(tile_row)).token + diagonal_ : own(tile_row) - diagonal_;
    const int before = kOwnsRows ? params_.window_left : params_.window_right;
    const int after = kOwnsRows ? params_.window_right : params_.window_left;
    const auto within = [&](int64_t token) {
      return static_cast<int>(
          clamped<int64_t>(token * (kOwnsRows ? 1 : gqa_group_), others.begin, others.end));
    };
    const Range window{before < 0 ? others.begin : within(position - before),
                       after < 0 ? others.end : within(position + after + 1)};
    if (kReading == gpu::Reading::kSpeculative || !documents_) return window;
    // On RDNA3 an opaque value counts as divergent, which would move the loop's bounds into VGPRs.
    const int64_t entry = gpu::kVendor == gpu::Vendor::kNvidia ? gpu::opaque(batch) : batch;
    const Range document = documents_[entry * params_.queries + position];
    const auto in_window = [&](int token) {
      return clamped(token * (kOwnsRows ? 1 : gqa_group_), window.begin, window.end);
    };
    return {in_window(document.begin), in_window(document.end)};
  }

  // Whether `visible` hides any score in this range of the other side.
  LANEWISE_DEVICE bool is_edge(int first_other, int count) const {
    return first_other < seen_by_all_.begin || first_other + count > seen_by_all_.end;
  }

 private:
  // The sequence's length in the cache, appended keys included.
  LANEWISE_DEVICE int cached_keys() const {
    const int64_t length = gpu::read_index<kReading>(params_.cache.lengths, batch), most = params_.keys;
    return length < 0 ? 0 : static_cast<int>(lesser(lesser(length, most) + params_.cache.appended, most));
  }

  LANEWISE_DEVICE int first_cached_key(int end) const {
    return static_cast<int>(clamped<int64_t>(gpu::read_index<kReading>(params_.cache.starts, batch), 0, end));
  }

  // Sequence 0 is the tokens before the first offset, and sequence batch + 1 those after the last.
  LANEWISE_DEVICE int start_of(int sequence, bool of_queries) const {
    const int tokens = of_queries ? params_.queries : params_.keys;
    if (sequence == 0) return 0;
    if (sequence > params_.batch + 1) return tokens;
    // A speculative read assumes equally long sequences, as in a decode step, and so skips the search's
    // loads.
    if (kReading == gpu::Reading::kSpeculative && of_queries)
      return (sequence - 1) * (tokens / greater(params_.batch, 1));
    const Indices offsets = of_queries ? params_.query_offsets : params_.key_offsets;
    return static_cast<int>(clamped<int64_t>(gpu::read_index<kReading>(offsets, sequence - 1), 0, tokens));
  }

  // Bisects the offsets for the sequence that has this tile. Sequence s starts at tile (its first index /
  // tile_size + s), which leaves room for each partial tile and needs no prefix sum. Narrows `queries` and
  // `keys` to that sequence, and returns the tile's number within it.
  LANEWISE_DEVICE int find_sequence(int tile, int tile_size, Range& queries, Range& keys) {
    const auto first_tile = [&](int s) {
      return start_of(s, kOwnsRows) * (kOwnsRows ? gqa_group_ : 1) / tile_size + s;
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
    const auto range_of = [&](bool of_queries) {
      const bool sees_nothing = of_queries != kOwnsRows && (low == 0 || low > params_.batch);
      const int begin = start_of(low, of_queries);
      return Range{begin, sees_nothing ? begin : greater(begin, start_of(low + 1, of_queries))};
    };
    sequence = low - 1;
    queries = range_of(true);
    keys = range_of(false);
    if (kOwnsRows && params_.cache.page_table.data && keys.size() > 0) {
      const int capacity = params_.keys / static_cast<uint32_t>(params_.batch), begin = (low - 1) * capacity;
      keys = {begin, begin + lesser(keys.size(), capacity)};
    }
    return tile - first_tile(low);
  }

  const AttentionParams& params_;
  const int& gqa_group_;
  const Range* const& documents_;
  int diagonal_;
  Range seen_by_all_;
};

using RowWork = BlockWork<Side::kRows>;
using SpeculativeRowWork = BlockWork<Side::kRows, gpu::Reading::kSpeculative>;

}  // namespace lanewise::attention
