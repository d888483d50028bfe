// Sparse attention as panel products, with heads across the lanes. Compiled once for each instruction set.
#include "arch/cpu/matrices_simd.h"
#include "arch/cpu/panels_simd.h"
#include "attention/common/cpu/softmax_simd.h"

inline constexpr int kSparseLanes = kLanes, kSparseTileWidth = kRegisterTileWidth;

// The online softmax over a block of keys: turns products into probabilities, and rescales the outputs.
inline void softmax_listed(const SparseAttentionParams& params, int keys, int width,
                           SparseWorkspace& workspace) {
  for (int lane = 0; lane < width; lane += kLanes) {
    const auto score = [&](int key) { return workspace.scores + key * width + lane; };
    const F32 past = load(workspace.max + lane);
    F32 max = past, sum{};
    for (int key = 0; key < keys; ++key) {
      store(score(key), load(score(key)) * params.scale);
      max = larger(load(score(key)), max);
    }
    const F32 shift = shift_for(max), decay = exp_of_negative(past - shift);
    for (int key = 0; key < round_up(keys, kLanes); ++key) {
      const F32 prob = key < keys ? exp_of_negative(load(score(key)) - shift) : F32{};
      store(workspace.probs + key * width + lane, prob);
      sum += prob;
    }
    store(workspace.max + lane, max);
    store(workspace.sum + lane, mul_add(load(workspace.sum + lane), decay, sum));
    for (int channel = 0; channel < params.head_size; ++channel) {
      float* output = workspace.outputs + channel * width + lane;
      store(output, load(output) * decay);
    }
  }
}

template <DType kDType>
void attend_to_rows(const SparseAttentionParams& params, const void* const* rows, int keys, int width,
                    SparseWorkspace& workspace) {
  const int size = params.head_size, words = words_for<FloatDot>(size), pitch = word_pitch_for(size);
  const ListedRows<kDType> source{rows, size};
  PrefetchQueue queue;
  PrefetchQueue::Pending nothing = queue.take();
  for (int first = 0; first < words; first += kPanelWords) {
    const int count = lesser(kPanelWords, words - first);
    pack_k_major<FloatDot>(source, 0, keys, first, count, workspace.panel);
    multiply_panel<FloatDot, kPanelPitch>({workspace.panel, 1, keys, count, workspace.queries + first * width,
                                           width, workspace.scores, first > 0},
                                          nothing);
  }
  softmax_listed(params, keys, width, workspace);
  pack_mn_major<FloatDot>(source, 0, keys, 0, size, workspace.panel, pitch);
  multiply_panel<FloatDot, 1>({workspace.panel, pitch, size, words_for<FloatDot>(keys), workspace.probs,
                               width, workspace.outputs, true},
                              nothing);
}

inline void write_heads(const SparseAttentionParams& params, SparseTask task, int width,
                        SparseWorkspace& workspace) {
  const int size = params.head_size;
  unpack_sums(workspace.outputs, width, size, task.heads, workspace.rows, kMaxSparseHeadSize);
  for (int i = 0; i < task.heads; ++i) {
    const int head = task.first_head + i;
    const float sink = params.sinks.data ? value_at(params.sinks, head) : -INFINITY, sum = workspace.sum[i];
    const float share = sum == 0 ? 0.0f : 1.0f / (sum + std::exp(sink - workspace.max[i]));
    void* out = address_in(params.out, params.dtype, 0, task.token, head);
    for (int at = 0; at < size; at += kLanes)
      store_floats(params.dtype, out, at, size, load(workspace.rows + i * kMaxSparseHeadSize + at) * share);
  }
}

inline void attend_to_list(const SparseAttentionParams& params, SparseTask task, SparseWorkspace& workspace) {
  const DType dtype = params.dtype;
  const int64_t batch = task.token / params.queries;
  const int width = round_up(task.heads, kLanes), size = params.head_size;
  const void* source[greater(kKeyBlock, kRegisterTileWidth)];
  for (int i = 0; i < task.heads; ++i)
    source[i] = address_in(params.q, dtype, batch, task.token % params.queries, task.first_head + i);
  pack_micropanel<FloatDot>({source, task.heads, dtype, size}, 0, width, 0, words_for<FloatDot>(size),
                            workspace.queries);
  std::fill_n(workspace.max, width, -INFINITY);
  std::fill_n(workspace.sum, width, 0.0f);
  std::fill_n(workspace.outputs, word_pitch_for(size) * width, 0.0f);

  const auto attend = dtype == DType::kF32    ? attend_to_rows<DType::kF32>
                      : dtype == DType::kBF16 ? attend_to_rows<DType::kBF16>
                                              : attend_to_rows<DType::kF16>;
  for (int entry = 0; entry < params.listed;) {
    int keys = 0;
    for (; entry < params.listed && keys < kKeyBlock; ++entry) {
      if (const int row = params.row_at(task.token, entry); row >= 0)
        source[keys++] = address_in(params.kv, dtype, batch, row, 0);
    }
    if (keys > 0) attend(params, source, keys, width, workspace);
  }
  write_heads(params, task, width, workspace);
}
