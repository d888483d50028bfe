// What the passes of f32 attention share. A block owns 64 rows or keys, and each step takes 64 of the other
// side: it finds their scores, turns those into weights, and adds the weights times one of that side's
// tensors.
//
// Both sides pass through shared memory a panel at a time, so one kernel serves every head size. A block sums
// 128 channels at a time, and finds the scores again for each further part of a larger head.
#pragma once

#include "attention/common/gpu/alibi.cuh"
#include "attention/common/gpu/kv_access.cuh"
#include "attention/dense/gpu/f32_products.cuh"

namespace lanewise::attention {

inline constexpr int kF32SharedBytes = 2 * Panel::kBytes;

LANEWISE_DEVICE Panel left_panel() { return {{0}}; }
LANEWISE_DEVICE Panel right_panel() { return {{Panel::kBytes}}; }

template <Side kOwn>
class F32Steps {
 public:
  using Work = BlockWork<kOwn>;
  static constexpr int kPanels = kF32Channels / kF32Panel;

  const Problem& problem;
  const Work& work;
  const int first_channel;  // Of the sums.

  LANEWISE_DEVICE F32Steps(const Problem& problem, const Work& work, int first_channel)
      : problem(problem), work(work), first_channel(first_channel) {}

  LANEWISE_DEVICE static int warp_row() { return 16 * gpu::warp_id(); }

  // A warp with no rows, as in a decode step, only copies.
  LANEWISE_DEVICE bool has_rows() const { return warp_row() < work.owned; }

  // The warp's dot products of the two sides.
  LANEWISE_DEVICE PanelDots dots(const HeadRows& of_rows, const HeadRows& of_keys, Step step) const {
    const HeadRows &own = Work::kOwnsRows ? of_rows : of_keys, &other = Work::kOwnsRows ? of_keys : of_rows;
    const int head_size = problem.params.head_size;
    PanelDots found;
    LANEWISE_NO_UNROLL
    for (int channel = 0; channel < head_size; channel += kF32Panel) {
      gpu::sync_block();
      copy_panel(left_panel(), head_size - channel, [&](int i) {
        return pointer<Work::kOwnsRows>(own, work.first + i, i < work.owned, channel);
      });
      load_others(other, step, channel);
      if (has_rows()) found.add(left_panel(), right_panel(), lesser(head_size - channel, kF32Panel));
    }
    return found;
  }

  // Turns a tile of dot products into base-2 scores, and gives the softcap's slope at each.
  LANEWISE_DEVICE gpu::Accumulator find_scores(gpu::Accumulator (&scores)[1], Step step, int tile) const {
    const ScoreScale& scale = problem.scale;
    gpu::Accumulator slopes;
    for_each_value(scores, [&](float dot, int, int i) {
      slopes.values[i] = 1.0f;
      return rounded_product(dot, scale.before);
    });
    if (scale.cap > 0.0f) {
      for_each_value(scores, [&](float exponent, int, int i) {
        // ScoreScale's own tanh is good to 1e-7 of the cap, which is too coarse here.
        const float tanh = tanhf(exponent * (0.5f / kLog2E));
        slopes.values[i] = fmaf(-tanh, tanh, 1.0f);
        return rounded_product(tanh, scale.cap);
      });
    }
    const int first = step.first + 16 * tile;
    if (problem.params.alibi.slopes) add_alibi(scores, problem.params, work, warp_row(), first);
    if (step.is_mixed) mask_by_content(scores, problem, work, warp_row(), first);
    if (work.is_edge(first, 16)) mask_by_position(scores, work, warp_row(), first);
    return slopes;
  }

  // Multiplies the sums by `keep`, row by row, and adds the left panel times the other side's `tensor`.
  LANEWISE_DEVICE void accumulate(const HeadRows& tensor, Step step, const float (&keep)[PanelSums::kRows]) {
    LANEWISE_UNROLL
    for (int panel = 0; panel < kPanels; ++panel) {
      const int channel = first_channel + panel * kF32Panel;
      if (channel >= problem.params.head_size) break;
      gpu::sync_block();
      load_others(tensor, step, channel);
      if (has_rows()) sums_[panel].add(left_panel(), right_panel(), keep);
    }
  }

  // Gives the sums as accumulators, and leaves shared memory free.
  LANEWISE_DEVICE void finish(gpu::Accumulator (&sums)[kF32Channels / 16]) const {
    LANEWISE_UNROLL
    for (int panel = 0; panel < kPanels; ++panel) {
      gpu::sync_block();
      sums_[panel].store(left_panel());
      gpu::sync_warp();
      LANEWISE_UNROLL
      for (int tile = 0; tile < Panel::kTiles; ++tile)
        sums[panel * Panel::kTiles + tile] = left_panel().read(tile);
    }
    gpu::sync_block();
  }

 private:
  // A row or a key of `tensor`, from `channel` on.
  template <bool kIsRow>
  LANEWISE_DEVICE RowOf<float> pointer(const HeadRows& tensor, int index, bool is_present,
                                       int channel) const {
    const AttentionParams& params = problem.params;
    const Row row = kIsRow ? work.row_at(index) : Row{index, work.kv_head};
    RowOf<float> found{address_of<float>(tensor, work.batch, row.token, row.head), is_present};
    if (!kIsRow && Work::kOwnsRows && params.cache.page_table.data) {
      found = paged_key_pointer<gpu::Reading::kAfterWait, float>(tensor, params, work.batch, index, row.head,
                                                                 is_present);
    }
    return {found.start + channel, found.is_present};
  }

  // Fills the right panel, and waits for the left one too.
  LANEWISE_DEVICE void load_others(const HeadRows& tensor, Step step, int channel) const {
    uint64_t seen = ~uint64_t{0};
    if constexpr (Work::kOwnsRows) seen = StepKeys<kF32Panel>(problem, work, step).seen();
    copy_panel(right_panel(), problem.params.head_size - channel, [&](int i) {
      const int index = step.first + i;
      return pointer<!Work::kOwnsRows>(tensor, index, index < work.others.end && (seen >> i & 1), channel);
    });
    gpu::wait_for_copies<0>();
    gpu::sync_block();
  }

  PanelProduct sums_[kPanels];
};

}  // namespace lanewise::attention
