// Attention backward, over a Product: the portable multiply, or Hopper's.
//
// One launch's blocks own query rows and loop over keys. Another's own keys and loop over query rows. Each
// side has two tensors, so the same code serves both:
//
//     side      first    second
//     rows      Q        dO            S  = own first  . other first
//     keys      K        V             dP = own second . other second
//
//     P = exp(S - lse)      dS = P (dP - delta)
//     dQ or dK += dS . other first        dV += P . dO
//
// The scores are computed twice, once for each side. In return nothing is added atomically, so the bits never
// vary, and a gradient has f32 copies only when it is too small to fill the GPU.
#pragma once

#include "attention/common/gpu/alibi.cuh"
#include "attention/common/gpu/dropout.cuh"
#include "attention/dense/gpu/backward_problem.cuh"

namespace lanewise::attention {

template <class T, int kChannels, Gradients kGradients, class Product>
class Backward {
  static constexpr BackwardShape kShape = backward_shape(gpu::kVendor, kChannels, Product::kIsWgmma);
  static constexpr bool kWantsFirst = kGradients != Gradients::kValues;
  static constexpr bool kWantsValues =
      kGradients == Gradients::kValues || kGradients == Gradients::kKeysAndValues;
  static constexpr int kStreamed = kShape.streamed, kStages = kShape.stages;
  static_assert(kStages == (gpu::kCopiesHoldRegisters ? 1 : 2), "registers are the second stage");

 public:
  static constexpr bool kOwnsRows = kGradients == Gradients::kQueries, kIsPlain = false;
  static constexpr int kOwned = 16 * kShape.warps, kThreads = kShape.warps * gpu::kLanes;

 private:
  using Work = BlockWork<kOwnsRows ? Side::kRows : Side::kKeys>;
  using OwnTile = gpu::KMajorTile<kOwned, kChannels>;
  using Rows = gpu::KMajorTile<kStreamed, kChannels>;
  using TwoWay = gpu::TwoWayTile<kStreamed, kChannels>;
  using FirstTile = std::conditional_t<kWantsFirst, TwoWay, Rows>;
  using SecondTile = std::conditional_t<kWantsValues, TwoWay, Rows>;
  template <class Tile>
  using Copy = std::conditional_t<kOwnsRows, gpu::TileCopy<Tile, kThreads>, RowStream<Tile, kThreads>>;
  using Scores = gpu::Accumulator[kStreamed / 16];
  using Sums = gpu::Accumulator[kChannels / 16];

  // RDNA3's LDS has no room for both owned tiles, so the second's fragments come from global memory.
  static constexpr bool kStagesOwnSecond = gpu::kVendor == gpu::Vendor::kNvidia;
  static constexpr uint32_t kFirstStage = (kStagesOwnSecond ? 2 : 1) * OwnTile::kBytes;
  static constexpr uint32_t kStageBytes = FirstTile::kBytes + SecondTile::kBytes,
                            kTerms = kFirstStage + kStages * kStageBytes;

 public:
  static constexpr uint32_t kSharedBytes =
      greater<uint32_t>(kTerms + kStages * kStreamed * sizeof(RowTerms), kShape.warps* kStagingBytes);
  static_assert(kSharedBytes <= kShape.shared_bytes);

  LANEWISE_DEVICE explicit Backward(const BackwardProblem& problem)
      : problem_(problem), work_(problem.params, problem.grid, kOwned, kStreamed) {}

  LANEWISE_DEVICE void run() {
    using namespace gpu;
    if (work_.owned == 0) return;
    const AttentionParams& params = problem_.params;
    const OwnTile own_first{{0}};
    copy_owned_rows<kThreads>(own_first, kOwnsRows ? params.q : params.k, params.head_size, work_);
    const auto own_second = find_own_second();
    LANEWISE_UNROLL
    for (int slot = 0; kOwnsRows && slot < Accumulator::kRowSlots; ++slot)
      own_terms_[slot] = problem_.terms_of(work_)[work_.own(warp_row() + Accumulator::row(slot))];

    Steps<Work, kStreamed> steps(work_, problem_.map);
    Step step = steps.take();
    start(0, step);
    await(0);
    Sums grad_first = {}, grad_values = {};
    LANEWISE_NO_UNROLL
    for (int stage = 0; steps.has(step); stage = (stage + 1) % kStages) {
      const Step current = step;
      step = steps.take();
      if (!kCopiesHoldRegisters) start((stage + 1) % kStages, step);

      const bool has_shifts = some_row_has_shift(stage);  // Early, so that the products hide its latency.
      Scores probs, grad_scores;
      Product::multiply(probs, own_first, warp_row(), Rows{{first_tile(stage).base}});
      if constexpr (kWantsFirst) {
        Product::multiply(grad_scores, own_second, warp_row(), Rows{{second_tile(stage).base}});
        Product::settle(grad_scores);
      }
      Product::settle(probs);
      KeptScores<kStreamed / 16> kept;
      if (drops()) {
        kept.draw(params, work_, warp_row(), current.first);
        if constexpr (kWantsFirst) kept.apply(grad_scores, params.value_scale);
      }
      differentiate(probs, grad_scores, stage, current, has_shifts);
      if (kWantsValues && drops()) kept.apply(probs, params.value_scale);
      if (kCopiesHoldRegisters) start(0, step);

      if constexpr (kWantsValues) Product::accumulate(grad_values, probs, second_tile(stage).columns());
      if constexpr (kWantsFirst) Product::accumulate(grad_first, grad_scores, first_tile(stage).columns());
      if constexpr (kWantsValues) Product::settle(grad_values);
      if constexpr (kWantsFirst) Product::settle(grad_first);
      if (kStages == 1) sync_block();
      await((stage + 1) % kStages);
    }
    if constexpr (kWantsFirst) write_gradient<T>(grad_first, false, problem_, work_, warp_row());
    if constexpr (kWantsValues) write_gradient<T>(grad_values, true, problem_, work_, warp_row());
  }

 private:
  LANEWISE_DEVICE bool drops() const { return !Product::kIsWgmma && problem_.params.dropout.seed; }
  LANEWISE_DEVICE static int warp_row() { return 16 * gpu::warp_id(); }
  LANEWISE_DEVICE static FirstTile first_tile(int stage) { return {{kFirstStage + stage * kStageBytes}}; }
  LANEWISE_DEVICE static SecondTile second_tile(int stage) {
    return {{first_tile(stage).base + FirstTile::kBytes}};
  }
  LANEWISE_DEVICE static float* staged_lse(int stage) {
    return gpu::shared_at<float>(kTerms) + 2 * stage * kStreamed;
  }
  LANEWISE_DEVICE static float* staged_delta(int stage) { return staged_lse(stage) + kStreamed; }

  LANEWISE_DEVICE auto find_own_second() const {
    const HeadRows& tensor = kOwnsRows ? problem_.grad_out : problem_.params.v;
    if constexpr (kStagesOwnSecond) {
      const OwnTile tile{{OwnTile::kBytes}};
      if (kWantsFirst) copy_owned_rows<kThreads>(tile, tensor, problem_.params.head_size, work_);
      return tile;
    } else {
      return gpu::GlobalRows<kChannels>{owned_row(tensor, work_, warp_row() + gpu::Accumulator::row(0)),
                                        problem_.params.head_size};
    }
  }

  LANEWISE_DEVICE void start(int stage, Step step) {
    if constexpr (kOwnsRows) {
      const AttentionParams& params = problem_.params;
      const StepKeys<kStreamed> keys(problem_, work_, step);
      keys.start(first_copy_, first_tile(stage), params.k);
      keys.start(second_copy_, second_tile(stage), params.v);
    } else {
      first_copy_.seek(problem_.indexed_q, work_, step.first);
      first_copy_.start(first_tile(stage), problem_.indexed_q, problem_, work_, step.first);
      second_copy_.seek(problem_.indexed_grad_out, work_, step.first);
      second_copy_.start(second_tile(stage), problem_.indexed_grad_out, problem_, work_, step.first);
      next_terms_ = load_step_terms<kStreamed>(problem_.terms_of(work_), work_, step.first);
    }
    gpu::commit_copies();
  }

  LANEWISE_DEVICE void await(int stage) {
    first_copy_.finish(first_tile(stage));
    second_copy_.finish(second_tile(stage));
    if (!kOwnsRows && gpu::thread_id() < kStreamed) {
      staged_lse(stage)[gpu::thread_id()] = next_terms_.lse;
      staged_delta(stage)[gpu::thread_id()] = next_terms_.delta;
    }
    gpu::wait_for_copies<0>();
    Product::publish_copies();
    gpu::sync_block();
  }

  // The terms of the query row of a lane's value i, in a tile of scores.
  LANEWISE_DEVICE RowTerms terms_at(int stage, int tile, int i) const {
    const int tile_row = 16 * tile + gpu::Accumulator::column(i);
    return kOwnsRows ? own_terms_[gpu::Accumulator::slot_of(i)]
                     : RowTerms{staged_lse(stage)[tile_row], staged_delta(stage)[tile_row]};
  }

  LANEWISE_DEVICE bool some_row_has_shift(int stage) const {
    bool found = false;
    if constexpr (kOwnsRows) {
      LANEWISE_UNROLL
      for (const RowTerms& own : own_terms_) found |= RowTerms::has_shift(own.lse);
    } else {
      LANEWISE_UNROLL
      for (int tile_row = 0; tile_row < kStreamed; tile_row += gpu::kLanes)
        found |= RowTerms::has_shift(staged_lse(stage)[(tile_row + gpu::opaque(gpu::lane_id())) % kStreamed]);
    }
    return gpu::any_lane(found);
  }

  // Turns S into P, and dP into dS.
  LANEWISE_DEVICE void differentiate(Scores& probs, Scores& grad_scores, int stage, Step step,
                                     bool has_shifts) const {
    const ScoreScale& scale = problem_.scale;
    const auto change_grads = [&](auto change) {
      if constexpr (kWantsFirst) {
        for_each_value(grad_scores, [&](float grad, int tile, int i) {
          return change(grad, probs[tile].values[i], tile, i);
        });
      }
    };
    change_grads([&](float grad, float, int tile, int i) { return grad - terms_at(stage, tile, i).delta; });
    if (scale.needs_pass) scale_scores(probs, scale);
    if (scale.cap > 0.0f) {
      const float per_cap = 1.0f / scale.cap;
      change_grads([&](float grad, float score, int, int) {
        return grad * (1.0f - score * per_cap * (score * per_cap));
      });
    }
    if (!Product::kIsWgmma && problem_.params.alibi.slopes)
      add_alibi(probs, problem_.params, work_, warp_row(), step.first);
    if (step.is_mixed || work_.is_edge(step.first, kStreamed)) {
      if (step.is_mixed) mask_by_content(probs, problem_, work_, warp_row(), step.first);
      if (work_.is_edge(step.first, kStreamed)) mask_by_position(probs, work_, warp_row(), step.first);
      change_grads([&](float grad, float score, int, int) { return score == -gpu::kInfinity ? 0.0f : grad; });
    }
    if (has_shifts) {
      subtract_shifts(probs, problem_, work_, warp_row(), step.first,
                      [&](int tile, int i) { return terms_at(stage, tile, i).lse; });
    }
    for_each_value(probs, [&](float score, int tile, int i) {
      return gpu::fast_exp2(fmaf(score, scale.factor, -terms_at(stage, tile, i).lse));
    });
    change_grads([](float grad, float prob, int, int) { return grad * prob; });
  }

  const BackwardProblem& problem_;
  const Work work_;
  Copy<FirstTile> first_copy_;
  Copy<SecondTile> second_copy_;
  RowTerms own_terms_[gpu::Accumulator::kRowSlots], next_terms_;
};

}  // namespace lanewise::attention
