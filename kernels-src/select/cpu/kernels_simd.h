// Top-k's filter and the indexer. Compiled once for each instruction set.
#include "arch/cpu/matrices_simd.h"
#include "arch/cpu/panels_simd.h"

// Leaves the best k of columns [begin, end) at the front of `keys`, in no order. Once k are listed, a column
// must beat the worst of them, and few vectors hold one that does.
inline void list_best(Floats row, int begin, int end, int k, SortKey* keys) {
  const int full = k + greater(k, TopKWorkspace::kLeastGrowth);
  int count = 0;
  float worst = NAN;  // Every value passes a comparison with NaN below.
  for (int at = begin; at < end; at += kLanes) {
    const F32 values = load_floats(row.dtype, row.data, at, end);
    for (uint32_t lanes = lane_bits(~(values <= worst)); lanes; lanes &= lanes - 1) {
      const int lane = __builtin_ctz(lanes);
      if (at + lane < end) keys[count++] = sort_key(values[lane], at + lane);
    }
    if (count < full) continue;
    std::nth_element(keys, keys + k - 1, keys + count);
    count = k;
    worst = value_of(keys[k - 1]);
  }
  if (count > k) std::nth_element(keys, keys + k - 1, keys + count);
}

// sums[key] += the weighted relu of dots[key][head], over one register tile's heads.
inline void add_heads(const float* dots, int width, const float* weights, int heads, int keys, float* sums) {
  for (int key = 0; key < keys; key += kLanes) {
    F32 totals[kLanes] = {};
    for (int head = 0; head < width; head += kLanes) {
      const F32 weight = load_floats(DType::kF32, weights, head, heads);
      for (int i = 0; i < lesser(kLanes, keys - key); ++i)
        totals[i] = mul_add(larger(F32{}, load(dots + (key + i) * width + head)), weight, totals[i]);
    }
    store(sums + key, load(sums + key) + sum_each(totals));
  }
}

template <class Dot, DType kDType>
void score_block(const IndexerParams& params, IndexerTask task, IndexerWorkspace& workspace) {
  const int keys = lesser(task.kKeys, params.keys - task.first_key), words = words_for<Dot>(params.head_size);
  const void* first = element_at(params.k, kDType, task.batch * params.batch_stride);
  const DenseRows<kDType> source{static_cast<const uint8_t*>(first), params.key_stride * size_of(kDType),
                                 params.head_size};
  pack_k_major<Dot>(source, task.first_key, keys, 0, words, workspace.keys);

  PrefetchQueue queue;
  PrefetchQueue::Pending nothing = queue.take();
  for (int query = task.first_query; query < lesser(task.first_query + task.kQueries, params.queries);
       ++query) {
    const int64_t token = task.batch * params.queries + query;
    const int visible = clamped(params.visible_keys(token) - task.first_key, 0, keys);
    std::fill_n(workspace.sums, task.kKeys, 0.0f);
    for (int head = 0; visible > 0 && head < params.heads; head += kRegisterTileWidth) {
      const int heads = lesser(kRegisterTileWidth, params.heads - head),
                width = register_tile_width(head, params.heads);
      const int64_t number = token * params.heads + head;
      const void* queries[kRegisterTileWidth];
      for (int i = 0; i < heads; ++i)
        queries[i] = element_at(params.q, kDType, (number + i) * params.head_size);
      pack_micropanel<Dot>({queries, heads, kDType, params.head_size}, 0, width, 0, words, workspace.heads);
      multiply_panel<Dot, kPanelPitch>(
          {workspace.keys, 1, visible, words, workspace.heads, width, workspace.dots, false}, nothing);
      add_heads(workspace.dots, width, params.weights + number, heads, visible, workspace.sums);
    }
    float* scores = params.scores + token * params.keys + task.first_key;
    for (int key = 0; key < visible; ++key) scores[key] = workspace.sums[key] * params.scale;
    std::fill(scores + visible, scores + keys, -INFINITY);
  }
}

inline void score_keys(const IndexerParams& params, IndexerTask task, IndexerWorkspace& workspace) {
  if (params.dtype == DType::kF32) return score_block<FloatDot, DType::kF32>(params, task, workspace);
  if (params.dtype == DType::kF16) return score_block<FloatDot, DType::kF16>(params, task, workspace);
  if (kHasPairDot && has_fast_pair_dot()) return score_block<Bf16Dot, DType::kBF16>(params, task, workspace);
  score_block<FloatDot, DType::kBF16>(params, task, workspace);
}
