// Where a sequence's keys and values lie: in one run, or in the pages of a cache.
#pragma once

#include <algorithm>
#include <cstring>

#include "attention/common/cpu/tiles.h"
#include "formats/e4m3.h"

namespace lanewise::cpu {

// Read in place of a key or value that is missing, or that must not matter.
alignas(kCacheLineBytes) inline constexpr float kZeroRow[kMaxForwardHeadSize] = {};

// `tensor` is k or v.
inline void* key_address(const AttentionParams& params, const HeadRows& tensor, int64_t batch, int64_t token,
                         int64_t head) {
  const int64_t index = batch * tensor.batch_stride + token * tensor.token_stride + head * tensor.head_stride;
  return static_cast<char*>(tensor.data) + index * params.kv_element_bytes();
}

// The params that one tile runs with. For e4m3, its scales take in the descales, and what decoding leaves
// out.
inline AttentionParams params_of(const RowTile& tile) {
  AttentionParams params = *tile.params;
  if (params.kv_format == KvFormat::kE4m3) {
    params.scale *= params.k_descale.at(tile.sequence.batch, tile.kv_head) / kE4m3InF16;
    params.value_scale *= params.v_descale.at(tile.sequence.batch, tile.kv_head) / kE4m3InF16;
  }
  return params;
}

// Consecutive keys in k and v.
struct KeyRun {
  int64_t batch;  // Or the page. Below 0 if the page is out of range.
  int token, count;
};

// The run that starts at a sequence's key `first`, and stops at `end` or sooner.
inline KeyRun run_at(const AttentionParams& params, int batch, int first, int end) {
  const KvCache& cache = params.cache;
  if (!cache.page_table.data) return {batch, first, end - first};
  const int64_t page =
      cache.page_table[int64_t{batch} * (params.keys / cache.page_size) + first / cache.page_size];
  const int token = first % cache.page_size;
  return {page < cache.pages ? page : -1, token, lesser(cache.page_size - token, end - first)};
}

// Writes a pointer to each of `keys` in `tensor`, which is k or v.
inline void list_rows(const RowTile& tile, const HeadRows& tensor, KeyRange keys, const void** pointers) {
  const AttentionParams& params = *tile.params;
  for (int key = keys.begin; key < keys.end;) {
    const KeyRun run = run_at(params, tile.sequence.batch, tile.sequence.first_key + key,
                              tile.sequence.first_key + keys.end);
    const void* first =
        run.batch < 0 ? kZeroRow : key_address(params, tensor, run.batch, run.token, tile.kv_head);
    const int64_t stride = run.batch < 0 ? 0 : tensor.token_stride * params.kv_element_bytes();
    for (int i = 0; i < run.count; ++i) *pointers++ = static_cast<const char*>(first) + i * stride;
    key += run.count;
  }
}

inline void append_row(const AttentionParams& params, Isa isa, const void* from, float descale, void* to) {
  if (params.kv_format == KvFormat::kAsQueries) {
    std::memmove(to, from, params.head_size * size_of(params.dtype));
    return;
  }
  float row[kMaxForwardHeadSize];
  widen_row(isa, {from, params.dtype}, params.head_size, row);
  std::transform(row, row + params.head_size, static_cast<uint8_t*>(to),
                 [descale](float value) { return e4m3_code(value / descale); });
}

// Sequences go in order, so the result is the same even if they share a page.
inline void append_heads(const AppendParams& append, Isa isa, int first_head, int end_head) {
  const AttentionParams& params = append.attention;
  const DType dtype = params.dtype;
  for (int b = 0; b < params.batch; ++b) {
    const int64_t length = params.cache.lengths.data ? params.cache.lengths[b] : params.keys;
    for (int i = 0; length >= 0 && i < params.cache.appended && i < params.keys - length; ++i) {
      const KeyRun run = run_at(params, b, static_cast<int>(length) + i, params.keys);
      for (int h = first_head; run.batch >= 0 && h < end_head; ++h) {
        append_row(params, isa, address_in(append.new_k, dtype, b, i, h), params.k_descale.at(b, h),
                   key_address(params, params.k, run.batch, run.token, h));
        append_row(params, isa, address_in(append.new_v, dtype, b, i, h), params.v_descale.at(b, h),
                   key_address(params, params.v, run.batch, run.token, h));
      }
    }
  }
}

}  // namespace lanewise::cpu
