// Chooses the kernel for one task, and merges the parts of a tile. Compiled once for each instruction set.
// clang-format off
#include "arch/cpu/lines_simd.h"
#include "arch/cpu/panels_simd.h"
#include "attention/softmax_simd.h"
#include "attention/decode_simd.h"
#include "attention/prefill_simd.h"
// clang-format on

template <DType kDType>
void attend_as(const RowTile& tile, KeyRange range, AttentionWorkspace& workspace, PartialRows out) {
  const AttentionParams& params = *tile.params;
  const void* rows[kMaxAttentionRows];
  for (int row = 0; row < tile.rows; ++row) rows[row] = tile.row_in(params.q, row);
  const GatheredLines queries{rows, tile.rows, kDType, params.head_size};
  const DenseLines<kDType> keys{tile.first_key_in(params.k), params.k.token_stride * size_of(kDType),
                                params.head_size};
  const DenseLines<kDType> values{tile.first_key_in(params.v), params.v.token_stride * size_of(kDType),
                                  params.head_size};

  if (tile.rows <= kMaxDecodeRows) return attend_few_rows(tile, queries, keys, values, range, workspace, out);
  if constexpr (kHasPairDot && kDType == DType::kBF16) {
    if (has_fast_pair_dot())
      return attend_many_rows<PairDot>(tile, queries, keys, values, range, workspace, out);
  }
  attend_many_rows<FloatDot>(tile, queries, keys, values, range, workspace, out);
}

// Reads no key outside `range`.
inline void attend(const RowTile& tile, KeyRange range, AttentionWorkspace& workspace, PartialRows out) {
  switch (tile.params->dtype) {
    case DType::kF32: return attend_as<DType::kF32>(tile, range, workspace, out);
    case DType::kBF16: return attend_as<DType::kBF16>(tile, range, workspace, out);
    case DType::kF16: return attend_as<DType::kF16>(tile, range, workspace, out);
  }
}

// Merges `parts` consecutive results for the tile, in order, adds the sinks, and writes out and lse.
inline void finish_rows(const RowTile& tile, PartialRows partial, int parts) {
  const AttentionParams& params = *tile.params;
  for (int row = 0; row < tile.rows; ++row) {
    const float sink = params.sinks.data ? value_at(params.sinks, tile.head_of(row)) : -INFINITY;
    float max = sink;
    for (int part = 0; part < parts; ++part) max = greater(max, partial.max(part * tile.rows + row));
    // Comparing first keeps an infinite sink, and a row with no key, from making a NaN.
    const auto weight_of = [max](float part_max) {
      return part_max == max ? 1.0f : std::exp(part_max - max);
    };

    float sum = sink == -INFINITY ? 0.0f : weight_of(sink);
    float* values = partial.values(row);
    for (int part = 0; part < parts; ++part) {
      const int from = part * tile.rows + row;
      const float weight = weight_of(partial.max(from));
      sum += weight * partial.sum(from);
      for (int at = 0; at < params.head_size; at += kLanes) {
        store(values + at,
              mul_add(splat(weight), load(partial.values(from) + at), part == 0 ? F32{} : load(values + at)));
      }
    }

    // A row with no key may hold 0 * NaN from a key that its neighbours see.
    const KeyRange seen = tile.keys_of(row);
    const bool is_empty = seen.begin == seen.end || sum == 0;
    void* out = tile.row_in(params.out, row);
    for (int at = 0; at < params.head_size; at += kLanes) {
      store_floats(params.dtype, out, at, params.head_size, is_empty ? F32{} : load(values + at) / sum);
    }
    if (params.lse) *tile.lse_of(row) = max + std::log(sum);
  }
}
