// Attention forward in f32.
#include "attention/common/gpu/dropout.cuh"
#include "attention/dense/gpu/f32_steps.cuh"
#include "attention/dense/gpu/forward.cuh"

namespace lanewise::attention {

using namespace gpu;

using F32Forward = F32Steps<Side::kRows>;

// Turns the dot products in the left panel into probabilities, and gives what is left of each row's sums so
// far.
LANEWISE_DEVICE void exponentiate_step(const F32Forward& block, OnlineSoftmax& softmax, Step step,
                                       float (&keep)[PanelSums::kRows]) {
  const Panel panel = left_panel(), factors = right_panel();
  const AttentionParams& params = block.problem.params;
  LANEWISE_NO_UNROLL
  for (int tile = 0; tile < Panel::kTiles; ++tile) {
    Accumulator scores[1] = {panel.read(tile)};
    block.find_scores(scores, step, tile);
    panel.write(tile, scores[0]);
  }
  Accumulator scores[Panel::kTiles];
  LANEWISE_UNROLL
  for (int tile = 0; tile < Panel::kTiles; ++tile) scores[tile] = panel.read(tile);
  const Rescale rescale = softmax.update_max<true>(scores, 1.0f);
  LANEWISE_UNROLL
  for (Accumulator& tile : scores) tile = softmax.exponentiate<true>(tile, 1.0f);
  if (params.dropout.seed) {
    KeptScores<Panel::kTiles> kept;
    kept.draw(params, block.work, block.warp_row(), step.first);
    kept.apply(scores, 1.0f);
  }
  LANEWISE_UNROLL
  for (int tile = 0; tile < Panel::kTiles; ++tile) panel.write(tile, scores[tile]);

  // A lane's rows of sums are not its rows of scores.
  LANEWISE_UNROLL
  for (int slot = 0; Accumulator::column(0) == 0 && slot < Accumulator::kRowSlots; ++slot)
    factors.at(block.warp_row() + Accumulator::row(slot), 0) =
        rescale.is_needed ? rescale.factors[slot] : 1.0f;
  sync_warp();
  LANEWISE_UNROLL
  for (int i = 0; i < PanelSums::kRows; ++i) keep[i] = factors.at(PanelSums::row(i), 0);
}

__global__ void LANEWISE_BLOCKS_OF(kF32Threads, kF32BlocksPerSm)
    f32_attention(LANEWISE_IN_PLACE Problem problem, Partials partials) {
  pdl_wait_and_trigger();
  const AttentionParams& params = problem.params;
  const RowWork work(params, problem.grid, kF32Panel, kF32Panel);
  if (work.owned == 0) return;
  LANEWISE_NO_UNROLL
  for (int channel = 0; channel < params.head_size; channel += kF32Channels) {
    F32Forward block(problem, work, channel);
    OnlineSoftmax softmax;
    Steps<RowWork, kF32Panel> steps(work, problem.map);
    for (Step step = steps.take(); steps.has(step); step = steps.take()) {
      const PanelDots dots = block.dots(params.q, params.k, step);
      sync_block();
      dots.store(left_panel());
      sync_warp();
      float keep[PanelSums::kRows];
      exponentiate_step(block, softmax, step, keep);
      block.accumulate(params.v, step, keep);
    }
    Accumulator output[kF32Channels / 16];
    block.finish(output);
    write_rows<float, 1>(problem, work, partials, warp_id() * kStagingBytes, block.warp_row(), softmax,
                         output, channel);
    sync_block();  // See F32Steps::finish.
  }
}

Status launch_f32_forward(const Problem& problem, const Plan& plan, Partials partials,
                          const Context& context) {
  return launch<f32_attention>(context, plan.blocks, kF32Threads, kF32SharedBytes, problem, partials);
}

}  // namespace lanewise::attention
