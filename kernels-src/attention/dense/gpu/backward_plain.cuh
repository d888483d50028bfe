// Attention backward with two tiles of 16 rows or keys to a warp. backward.cuh has the algebra.
//
// With one tile, each fragment that a warp loads serves one multiply, and on NVIDIA shared memory then sets
// the speed. Here each serves two. As in the plain forward kernel, that leaves no registers for masks,
// scattered documents, a softcap, dropout or ALiBi.
#pragma once

#include "attention/dense/gpu/backward_plain_warp.cuh"

namespace lanewise::attention {

// Copies one step of K or V after another. A pointer that moves on takes fewer registers than StepKeys.
template <class Tile, int kThreads>
class KeyStream {
  using Copy = gpu::TileCopy<Tile, kThreads>;

 public:
  LANEWISE_DEVICE void seek(const HeadRows& tensor, const RowWork& work) {
    next_ = address_of(tensor, work.batch, work.others.begin + Copy::row(0), work.kv_head);
  }

  // Only `count` keys remain.
  LANEWISE_DEVICE void start(Tile tile, const HeadRows& tensor, int head_size, int count) {
    int ahead = -Copy::kRowStep;
    gpu::start_row_copies(copy_, tile, head_size, [&](int tile_row) {
      return RowPointer{next_ + (ahead += Copy::kRowStep) * tensor.token_stride, tile_row < count};
    });
    next_ = gpu::opaque(next_ + Tile::kRows * tensor.token_stride);
  }

  LANEWISE_DEVICE void finish(Tile tile) { copy_.finish(tile); }

 private:
  Copy copy_;
  uint16_t* next_;
};

// dQ.
template <class T, int kChannels, int kStreamed>
class PlainQueries {
 public:
  static constexpr bool kOwnsRows = true, kIsPlain = true;
  static constexpr int kOwned = 4 * kWarpOwned, kThreads = 4 * gpu::kLanes;

 private:
  using Warp = PlainProducts<T, kChannels, kStreamed>;
  using OwnTile = gpu::KMajorTile<kOwned, kChannels>;
  using KeyTile = gpu::TwoWayTile<kStreamed, kChannels>;
  using ValueTile = gpu::KMajorTile<kStreamed, kChannels>;
  static constexpr uint32_t kStageBytes = KeyTile::kBytes + ValueTile::kBytes,
                            kTerms = 2 * OwnTile::kBytes + 2 * kStageBytes,
                            kWindows = kTerms + kOwned * sizeof(RowTerms);
  using Windows = StagedWindows<kWindows>;

 public:
  static constexpr uint32_t kSharedBytes = kWindows + kOwned * sizeof(Range);

  LANEWISE_DEVICE explicit PlainQueries(const BackwardProblem& problem)
      : problem_(problem), work_(problem.params, problem.grid, kOwned, kStreamed) {}

  LANEWISE_DEVICE void run() {
    using namespace gpu;
    if (work_.owned == 0) return;
    const OwnTile queries{{0}}, grad_outs{{OwnTile::kBytes}};
    copy_owned_rows<kThreads>(queries, problem_.params.q, problem_.params.head_size, work_);
    copy_owned_rows<kThreads>(grad_outs, problem_.grad_out, problem_.params.head_size, work_);
    key_copy_.seek(problem_.params.k, work_);
    value_copy_.seek(problem_.params.v, work_);
    start(0, work_.others.begin);
    const RowTerms own = problem_.terms_of(work_)[work_.own(thread_id())];
    shared_at<RowTerms>(kTerms)[thread_id()] = own;
    Windows::visible(thread_id()) = work_.visible(thread_id());
    const bool has_shifts = any_lane(RowTerms::has_shift(own.lse));
    await(0);

    const int tile_row = kWarpOwned * uniform(gpu::warp_id());
    const auto terms_at = [&](int r, int i) -> const RowTerms& {
      return shared_at<RowTerms>(kTerms)[tile_row + 16 * r + Accumulator::row(Accumulator::slot_of(i))];
    };
    typename Warp::Sums sums = {};
    LANEWISE_NO_UNROLL
    for (int first = work_.others.begin, stage = 0; first < work_.others.end;
         first += kStreamed, stage ^= 1) {
      const bool is_edge = Windows::is_edge(tile_row, first, kStreamed);
      start(stage ^ 1, first + kStreamed);
      typename Warp::Scores probs = {}, grads = {};
      Warp::multiply(probs, OwnFragments(queries, tile_row), key_tile(stage));
      Warp::template exponentiate<Windows>(probs, problem_, work_, tile_row, first, is_edge, has_shifts,
                                           [&](int r, int, int i) { return terms_at(r, i).lse; });
      Warp::multiply(grads, OwnFragments(grad_outs, tile_row), value_tile(stage));
      Warp::change_each(grads, [&](float grad, int r, int j, int i) {
        return probs[r][j].values[i] * (grad - terms_at(r, i).delta);
      });
      Warp::accumulate(sums, [&](int r, int j) { return grads[r][j]; }, key_tile(stage));
      await(stage ^ 1);
    }
    Warp::template write<Windows>(sums, false, problem_, work_, tile_row);
  }

 private:
  LANEWISE_DEVICE static KeyTile key_tile(int stage) { return {{2 * OwnTile::kBytes + stage * kStageBytes}}; }
  LANEWISE_DEVICE static ValueTile value_tile(int stage) {
    return {{key_tile(stage).base + KeyTile::kBytes}};
  }

  LANEWISE_DEVICE void start(int stage, int first) {
    const int count = work_.others.end - first;
    key_copy_.start(key_tile(stage), problem_.params.k, problem_.params.head_size, count);
    value_copy_.start(value_tile(stage), problem_.params.v, problem_.params.head_size, count);
    gpu::commit_copies();
  }

  LANEWISE_DEVICE void await(int stage) {
    key_copy_.finish(key_tile(stage));
    value_copy_.finish(value_tile(stage));
    gpu::wait_for_copies<0>();
    gpu::sync_block();
  }

  const BackwardProblem& problem_;
  const RowWork work_;
  KeyStream<KeyTile, kThreads> key_copy_;
  KeyStream<ValueTile, kThreads> value_copy_;
};

// dK and dV. A warp has registers for only one of them, so two warps share 32 keys. The dV warp hands P to
// the dK warp through shared memory. That one runs a step behind, so that a step needs only one barrier. It
// has no exponentials to take, so it makes the copies too.
//
//     between two barriers:     dV warp, at step n      dK warp, at step n - 1
//                               S = K . Q               copies Q and dO for step n + 1
//                               P = exp(S - lse)        dS = P (V . dO - delta)
//                               dV += P . dO            dK += dS . Q
template <class T, int kChannels, int kStreamed, int kHeld>
class PlainKeys {
 public:
  static constexpr bool kOwnsRows = false, kIsPlain = true;
  static constexpr int kOwned = 2 * kWarpOwned, kThreads = 4 * gpu::kLanes;

 private:
  using Warp = PlainProducts<T, kChannels, kStreamed>;
  using OwnTile = gpu::KMajorTile<kOwned, kChannels>;
  using RowTile = gpu::TwoWayTile<kStreamed, kChannels>;
  using Quad = gpu::AlignedArray<float, 4>;
  struct Halves {  // Of a lane's part of a tile.
    Quad quads[2];
  };
  struct alignas(16) StepTerms {
    float lse[kStreamed], minus_delta[kStreamed];
  };
  static constexpr int kStages = 3;
  static constexpr uint32_t kProbs = 2 * OwnTile::kBytes + kStages * 2 * RowTile::kBytes,
                            kTerms = kProbs + 2 * kOwned * kStreamed * sizeof(float),
                            kWindows = kTerms + kStages * sizeof(StepTerms);
  using Windows = StagedWindows<kWindows>;
  static_assert(kStreamed <= gpu::kLanes, "a warp votes on a step's shifts");

 public:
  static constexpr uint32_t kSharedBytes = kWindows + kOwned * sizeof(Range);

  LANEWISE_DEVICE explicit PlainKeys(const BackwardProblem& problem)
      : problem_(problem), work_(problem.params, problem.grid, kOwned, kStreamed) {}

  LANEWISE_DEVICE void run() {
    if (work_.owned == 0) return;
    copy_owned_rows<kThreads>(key_tile(), problem_.params.k, problem_.params.head_size, work_);
    copy_owned_rows<kThreads>(value_tile(), problem_.params.v, problem_.params.head_size, work_);
    warp_ < 2 ? run_key_warp() : run_value_warp();
  }

 private:
  LANEWISE_DEVICE int tile_row() const { return warp_ % 2 * kWarpOwned; }
  LANEWISE_DEVICE static int after(int stage) { return stage == kStages - 1 ? 0 : stage + 1; }
  LANEWISE_DEVICE static OwnTile key_tile() { return {{0}}; }
  LANEWISE_DEVICE static OwnTile value_tile() { return {{OwnTile::kBytes}}; }
  LANEWISE_DEVICE static RowTile queries(int stage) {
    return {{2 * OwnTile::kBytes + stage * 2 * RowTile::kBytes}};
  }
  LANEWISE_DEVICE static RowTile grad_outs(int stage) { return {{queries(stage).base + RowTile::kBytes}}; }
  LANEWISE_DEVICE static StepTerms& terms(int stage) { return gpu::shared_at<StepTerms>(kTerms)[stage]; }

  // Where half of a tile of P is handed over. Steps take two buffers in turn.
  LANEWISE_DEVICE Quad& handed(int first, int r, int j, int half) const {
    const uint32_t buffer = static_cast<uint32_t>(first) / kStreamed % 2;
    const uint32_t tile = ((2 * buffer + warp_ % 2) * 2 + r) * Warp::kTiles + j;
    return gpu::shared_at<Quad>(kProbs)[(2 * tile + half) * gpu::kLanes + gpu::lane_id()];
  }

  LANEWISE_DEVICE void run_value_warp() const {
    using namespace gpu;
    Windows::visible(tile_row() + lane_id()) = work_.visible(tile_row() + lane_id());
    wait_for_copies<0>();
    sync_block();
    const OwnFragments<OwnTile, kHeld> keys(key_tile(), tile_row());
    typename Warp::Sums sums = {};
    LANEWISE_NO_UNROLL
    for (int first = work_.others.begin, stage = 0; first < work_.others.end;
         first += kStreamed, stage = after(stage)) {
      const bool is_edge = Windows::is_edge(tile_row(), first, kStreamed);
      const float* lse = terms(stage).lse;
      const bool has_shifts = any_lane(RowTerms::has_shift(lse[lane_id() % kStreamed]));
      typename Warp::Scores probs = {};
      Warp::multiply(probs, keys, queries(stage));
      Warp::template exponentiate<Windows>(
          probs, problem_, work_, tile_row(), first, is_edge, has_shifts,
          [&](int, int j, int i) { return lse[16 * j + Accumulator::column(i)]; });
      // No load from shared memory can pass a store, so P is handed over only as it is needed.
      const auto hand_over = [&](int r, int j) {
        handed(first, r, j, 0) = bit_cast<Halves>(probs[r][j]).quads[0];
        handed(first, r, j, 1) = bit_cast<Halves>(probs[r][j]).quads[1];
        return probs[r][j];
      };
      Warp::accumulate(sums, hand_over, grad_outs(stage));
      sync_block();
    }
    sync_block();  // The end of the dK warp's last step.
    Warp::template write<Windows>(sums, true, problem_, work_, tile_row());
  }

  LANEWISE_DEVICE void run_key_warp() const {
    using namespace gpu;
    RowStream<RowTile, kThreads / 2> query_copy, grad_out_copy;
    query_copy.seek(problem_.indexed_q, work_, work_.others.begin);
    grad_out_copy.seek(problem_.indexed_grad_out, work_, work_.others.begin);
    const RowTerms* all_terms = opaque(problem_.terms_of(work_));
    RowTerms own;
    const auto start = [&](int stage, int first) {
      own = load_step_terms<kStreamed>(all_terms, work_, first);
      query_copy.start(queries(stage), problem_.indexed_q, problem_, work_, first);
      grad_out_copy.start(grad_outs(stage), problem_.indexed_grad_out, problem_, work_, first);
      commit_copies();
    };
    const auto await = [&](int stage) {
      query_copy.finish(queries(stage));
      grad_out_copy.finish(grad_outs(stage));
      if (thread_id() < kStreamed) {
        terms(stage).lse[thread_id()] = own.lse;
        terms(stage).minus_delta[thread_id()] = -own.delta;
      }
      wait_for_copies<0>();
      sync_block();
    };
    start(0, work_.others.begin);
    await(0);
    // Before the next barrier. If there are no steps it is the last, and dV is then staged over V.
    const OwnFragments<OwnTile, kHeld> values(value_tile(), tile_row());
    start(1, work_.others.begin + kStreamed);
    await(1);

    typename Warp::Sums sums = {};
    LANEWISE_NO_UNROLL
    for (int first = work_.others.begin, stage = 0; first < work_.others.end;
         first += kStreamed, stage = after(stage)) {
      const int free_stage = after(after(stage));
      if (first + 2 * kStreamed < work_.others.end) start(free_stage, first + 2 * kStreamed);
      typename Warp::Scores grads = {};
      Warp::change_each(grads, [&](float, int, int j, int i) {
        return terms(stage).minus_delta[16 * j + Accumulator::column(i)];
      });
      Warp::multiply(grads, values, grad_outs(stage));
      const auto grad_scores = [&](int r, int j) {
        Accumulator tile = bit_cast<Accumulator>(Halves{{handed(first, r, j, 0), handed(first, r, j, 1)}});
        LANEWISE_UNROLL
        for (int i = 0; i < Accumulator::kValues; ++i) tile.values[i] *= grads[r][j].values[i];
        return tile;
      };
      Warp::accumulate(sums, grad_scores, queries(stage));
      await(free_stage);
    }
    Warp::template write<Windows>(sums, false, problem_, work_, tile_row());
  }

  const BackwardProblem& problem_;
  const uint32_t warp_ = gpu::uniform(gpu::warp_id());
  const KeyWork work_;
};

}  // namespace lanewise::attention
