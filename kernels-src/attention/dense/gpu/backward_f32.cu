// Attention backward in f32: a launch for each gradient. backward.cuh has the algebra.
#include "attention/common/gpu/dropout.cuh"
#include "attention/dense/gpu/backward_problem.cuh"
#include "attention/dense/gpu/f32_steps.cuh"

namespace lanewise::attention {

using namespace gpu;

template <Gradients kGradient>
class F32Backward {
 public:
  static constexpr bool kOwnsRows = kGradient == Gradients::kQueries, kIsPlain = false;
  static constexpr int kOwned = kF32Panel, kThreads = kF32Threads, kSharedBytes = kF32SharedBytes;

  LANEWISE_DEVICE explicit F32Backward(const BackwardProblem& problem)
      : problem_(problem), work_(problem.params, problem.grid, kF32Panel, kF32Panel) {}

  LANEWISE_DEVICE void run() const {
    if (work_.owned == 0) return;
    LANEWISE_NO_UNROLL
    for (int channel = 0; channel < problem_.params.head_size; channel += kF32Channels) {
      Block block(problem_, work_, channel);
      Steps<Work, kF32Panel> steps(work_, problem_.map);
      for (Step step = steps.take(); steps.has(step); step = steps.take()) take_step(block, step);
      Accumulator sums[kF32Channels / 16];
      block.finish(sums);
      write_gradient<float>(sums, kIsValues, problem_, work_, block.warp_row(), channel);
      sync_block();  // See F32Steps::finish.
    }
  }

 private:
  static constexpr bool kIsValues = kGradient == Gradients::kValues;
  using Block = F32Steps<kOwnsRows ? Side::kRows : Side::kKeys>;
  using Work = typename Block::Work;

  LANEWISE_DEVICE void take_step(Block& block, Step step) const {
    const AttentionParams& params = problem_.params;
    const PanelDots dots = block.dots(params.q, params.k, step);
    const PanelDots grad_probs = kIsValues ? PanelDots{} : block.dots(problem_.grad_out, params.v, step);
    sync_block();
    dots.store(left_panel());
    if (!kIsValues) grad_probs.store(right_panel());
    sync_warp();
    LANEWISE_NO_UNROLL
    for (int tile = 0; tile < Panel::kTiles; ++tile) differentiate(block, step, tile);
    const HeadRows& other = kOwnsRows ? params.k : kIsValues ? problem_.grad_out : params.q;
    block.accumulate(other, step, {1.0f, 1.0f, 1.0f, 1.0f});
  }

  // Turns a tile of the left panel into P for dV. Otherwise the right panel has dP, and it becomes dS.
  LANEWISE_DEVICE void differentiate(const Block& block, Step step, int tile) const {
    const AttentionParams& params = problem_.params;
    const int first = step.first + 16 * tile;
    Accumulator scores[1] = {left_panel().read(tile)}, grads[1] = {};
    const Accumulator slopes = block.find_scores(scores, step, tile);
    if constexpr (kIsValues) {
      for_each_value(grads, [](float, int, int) { return 1.0f; });
    } else {
      grads[0] = right_panel().read(tile);
    }
    if (params.dropout.seed) {
      KeptScores<1> kept;
      kept.draw(params, work_, block.warp_row(), first);
      kept.apply(grads, params.value_scale);
    }
    const RowTerms* all_terms = problem_.terms_of(work_);
    const float* shifts = problem_.shifts + problem_.first_row(work_.batch, work_.kv_head);
    for_each_value(scores, [&](float score, int, int i) {
      const uint32_t row = kOwnsRows ? work_.own(block.warp_row() + Accumulator::row(Accumulator::slot_of(i)))
                                     : lesser(first + Accumulator::column(i), work_.others.end - 1);
      const RowTerms terms = all_terms[row];
      const float prob = fast_exp2(score - shifts[row] - terms.lse), grad = grads[0].values[i];
      const float weight = prob * (kIsValues ? grad : (grad - terms.delta) * slopes.values[i]);
      return score == -kInfinity ? 0.0f : weight;
    });
    left_panel().write(tile, scores[0]);
  }

  const BackwardProblem& problem_;
  const Work work_;
};

template <Gradients kGradient>
__global__ void LANEWISE_BLOCKS_OF(kF32Threads, kF32BlocksPerSm)
    f32_attention_gradient(LANEWISE_IN_PLACE BackwardProblem problem) {
  run_pass<F32Backward<kGradient>>(problem);
}

template <Gradients kGradient>
Status launch_f32_pass(BackwardProblem& problem, const Context& context) {
  return launch_pass<F32Backward<kGradient>, f32_attention_gradient<kGradient>>(problem, context);
}

Status launch_f32_backward(BackwardProblem& problem, const Context& context) {
  LANEWISE_TRY(launch_f32_pass<Gradients::kKeys>(problem, context));
  LANEWISE_TRY(launch_f32_pass<Gradients::kValues>(problem, context));
  return launch_f32_pass<Gradients::kQueries>(problem, context);
}

}  // namespace lanewise::attention
