// Cuts the backward pass into tasks. A task owns its rows' dQ, and adds into one of a few f32 copies of dK
// and dV, which are summed in order at the end. The cuts depend on shapes alone, so the bits never vary.
#pragma once

#include "attention/dense/cpu/plan.h"

namespace lanewise::cpu {

struct BackwardPlan {
  // A task takes the run's tiles part, part + parts and so on, which balances the work under a causal mask.
  struct Task {
    const RowRun* run;
    int kv_head, part;
  };

  std::vector<Task> tasks;
  int batch;  // 1 when packed.
  int parts = 1;
  bool shares_keys = false;  // Packed offsets decrease somewhere, so tasks must run one at a time.

  BackwardPlan(const AttentionParams& params, const RowRuns& runs) : batch(params.tensor_batch()) {
    constexpr int kWantedTasks = 16;
    int64_t keys_end = 0;
    for (const RowRun& run : runs) {
      if (run.sequence.keys == 0) continue;
      parts = greater(parts, ceil_div(run.rows, kMaxAttentionRows));
      const int64_t first_key = int64_t{run.sequence.batch} * params.keys + run.sequence.first_key;
      shares_keys |= first_key < keys_end;
      keys_end = greater(keys_end, first_key + run.sequence.keys);
    }
    const int64_t heads = greater<int64_t>(int64_t{batch} * params.kv_heads, 1);
    parts = static_cast<int>(lesser<int64_t>(parts, ceil_div(kWantedTasks, heads)));

    for (const RowRun& run : runs) {
      for (int part = 0; part < parts && part * kMaxAttentionRows < run.rows; ++part) {
        for (int head = 0; head < params.kv_heads; ++head) tasks.push_back({&run, head, part});
      }
    }
  }
};

// [batch, kv_heads, parts, keys], where each key has head_size floats of dK, unscaled, and then of dV.
struct KeyGradients {
  const AttentionParams& params;
  int parts;
  float* data;

  int pitch() const { return 2 * params.head_size; }

  float* at(int64_t batch, int head, int part, int key) const {
    return data + (((batch * params.kv_heads + head) * parts + part) * params.keys + key) * pitch();
  }
};

struct alignas(kCacheLineBytes) BackwardWorkspace : AttentionWorkspace {
  uint32_t grads[kMaxAttentionRows * kMaxHeadSize];  // dO, packed as the queries are.
  // Q and dO again, with channels across the lanes and rows as K.
  uint32_t query_channels[kMaxAttentionRows * kMaxHeadSize], grad_channels[kMaxAttentionRows * kMaxHeadSize];
  uint32_t value_rows[kKeyBlock * kPanelPitch];
  float grad_scores[kKeyBlock * kMaxRegisterTileWidth];
  uint32_t prob_panel[kKeyBlock * kPanelPitch], grad_score_panel[kKeyBlock * kPanelPitch];
  static_assert(kMaxAttentionRows <= kPanelWords && kMaxHeadSize <= kPanelWords);
};

}  // namespace lanewise::cpu
