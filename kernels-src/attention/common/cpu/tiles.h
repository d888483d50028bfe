// Sequences, and the tiles of rows that attention works on.
#pragma once

#include <cmath>
#include <unordered_map>
#include <vector>

#include "arch/cpu/panels.h"
#include "arch/cpu/rows.h"
#include "attention/params.h"

namespace lanewise::cpu {

// A row is one query in one head. A tile's rows share a KV head, so they share each read of K and V.
inline constexpr int kMaxAttentionRows = 256;
inline constexpr int kKeyBlock = 96;  // A multiple of every register tile, and of a vector of bf16 pairs.

struct KeyRange {
  int begin, end;
};

struct Sequence {
  int batch;                   // 0 when packed.
  int first_query, first_key;  // 0 unless packed, or after a cache's left padding.
  int queries, keys;
  int index = 0;  // The same as `batch`, unless sequences are packed.
  // With doc_ids, for each token: its document's first token, which also identifies the document, and one
  // past its last.
  const int32_t* document_begins = nullptr;
  const int32_t* document_ends = nullptr;
};

inline void* address_in(const HeadRows& tensor, DType dtype, int64_t batch, int64_t token, int64_t head) {
  return element_at(tensor.data, dtype,
                    batch * tensor.batch_stride + token * tensor.token_stride + head * tensor.head_stride);
}

// Row i is query i / gqa_group of the sequence, in head i % gqa_group of the GQA group.
struct RowTile {
  const AttentionParams* params;
  Sequence sequence;
  int kv_head, first_row, rows;

  int gqa_group() const { return params->query_heads / params->kv_heads; }
  int query_of(int row) const { return (first_row + row) / gqa_group(); }
  int head_of(int row) const { return kv_head * gqa_group() + (first_row + row) % gqa_group(); }

  // The key that the row sits on.
  int position_of(int row) const { return query_of(row) + (sequence.keys - sequence.queries); }

  // The row sees no key outside these. A mask, or a document that returns after a gap, may hide more.
  KeyRange keys_of(int row) const {
    const int query = query_of(row);
    const int64_t position = position_of(row);
    const int64_t low = sequence.document_begins ? sequence.document_begins[query] : 0;
    const int64_t high = sequence.document_ends ? sequence.document_ends[query] : sequence.keys;
    const int64_t begin = params->window_left < 0 ? low : position - params->window_left;
    const int64_t end = params->window_right < 0 ? high : position + params->window_right + 1;
    return {static_cast<int>(clamped(begin, low, high)), static_cast<int>(clamped(end, low, high))};
  }

  KeyRange keys() const {
    KeyRange all = keys_of(rows - 1);
    for (int row = 0; row < rows; row += gqa_group()) {
      const KeyRange own = keys_of(row);
      all = {lesser(all.begin, own.begin), greater(all.end, own.end)};
    }
    return all;
  }

  void* row_in(const HeadRows& tensor, int row) const {
    return address_in(tensor, params->dtype, sequence.batch, sequence.first_query + query_of(row),
                      head_of(row));
  }

  // The row's place in an array shaped as lse.
  int64_t index_of(int row) const {
    const int64_t head = int64_t{sequence.batch} * params->query_heads + head_of(row);
    return head * params->queries + sequence.first_query + query_of(row);
  }

  float sink_of(int row) const {
    return params->sinks.data ? value_at(params->sinks, head_of(row)) : -INFINITY;
  }
};

// Some of a sequence's rows, counted within one KV head. The runs of a call hold each of its queries once.
struct RowRun {
  Sequence sequence;
  int first_row, rows;
};

class RowRuns {
 public:
  explicit RowRuns(const AttentionParams& params) : params_(params) {
    if (params.query_offsets.data) {
      add_packed();
    } else {
      add_batch();
    }
  }

  RowRuns(const RowRuns&) = delete;

  auto begin() const { return runs_.begin(); }
  auto end() const { return runs_.end(); }

 private:
  void add(const Sequence& sequence, int first_query, int end_query) {
    const int gqa_group = params_.query_heads / params_.kv_heads;
    if (first_query < end_query)
      runs_.push_back({sequence, first_query * gqa_group, (end_query - first_query) * gqa_group});
  }

  void add_batch() {
    if (params_.doc_ids.data) documents_.resize(int64_t{2} * params_.batch * params_.queries);
    for (int b = 0; b < params_.batch; ++b) {
      const Indices starts = params_.cache.starts;
      const int end = keys_in(b),
                start = starts.data ? static_cast<int>(clamped<int64_t>(starts[b], 0, end)) : 0;
      Sequence sequence{b, 0, start, params_.queries, end - start, b};
      if (params_.doc_ids.data) find_documents(sequence);
      add(sequence, 0, sequence.queries);
    }
  }

  int keys_in(int batch) const {
    const KvCache& cache = params_.cache;
    if (!cache.lengths.data) return params_.keys;
    const int64_t length = lesser<int64_t>(cache.lengths[batch], params_.keys);
    return length < 0 ? 0 : static_cast<int>(lesser<int64_t>(length + cache.appended, params_.keys));
  }

  void find_documents(Sequence& sequence) {
    const int64_t first = int64_t{sequence.batch} * sequence.queries;
    int32_t* begins = documents_.data() + 2 * first;
    int32_t* ends = begins + sequence.queries;
    std::unordered_map<int64_t, int32_t> begin_of;
    for (int i = 0; i < sequence.queries; ++i) {
      begins[i] = begin_of.try_emplace(params_.doc_ids[first + i], i).first->second;
      ends[begins[i]] = i + 1;
    }
    for (int i = 0; i < sequence.queries; ++i) ends[i] = ends[begins[i]];
    sequence.document_begins = begins;
    sequence.document_ends = ends;
  }

  // Offsets that decrease can make sequences overlap. A query then belongs to the first that covers it.
  void add_packed() {
    std::vector<char> claimed(params_.queries);
    const auto claim = [&](const Sequence& sequence) {
      char* taken = claimed.data() + sequence.first_query;
      for (int begin = 0, end; begin < sequence.queries; begin = end + 1) {
        for (end = begin; end < sequence.queries && !taken[end];) taken[end++] = true;
        add(sequence, begin, end);
      }
    };
    for (int b = 0; b < params_.batch; ++b) {
      const KeyRange queries = range_at(params_.query_offsets, b, params_.queries);
      KeyRange keys = range_at(params_.key_offsets, b, params_.keys);
      if (params_.cache.page_table.data) {
        const int capacity = params_.keys / params_.batch;
        keys = {b * capacity, b * capacity + lesser(keys.end - keys.begin, capacity)};
      }
      claim({0, queries.begin, keys.begin, queries.end - queries.begin, keys.end - keys.begin, b});
    }
    claim({0, 0, 0, params_.queries, 0});
  }

  static KeyRange range_at(Indices offsets, int i, int size) {
    const int64_t begin = clamped<int64_t>(offsets[i], 0, size);
    return {static_cast<int>(begin), static_cast<int>(clamped<int64_t>(offsets[i + 1], begin, size))};
  }

  const AttentionParams& params_;
  std::vector<RowRun> runs_;
  std::vector<int32_t> documents_;
};

}  // namespace lanewise::cpu
