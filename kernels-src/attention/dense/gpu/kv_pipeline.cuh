// Brings each step's keys and values into shared memory, while the forward kernel multiplies.
//
// With one stage, V loads while the scores are computed, and the next K loads while V is multiplied. With
// two, the whole of the next step loads during this one, and a step needs one barrier in place of two.
#pragma once

#include "attention/common/gpu/kv_access.cuh"

namespace lanewise::attention {

// Call start and await_step. Then, while has_step: before_scores, after_scores, before_values and next.
// Without kHasMasks there are no masks, documents or pages.
template <class Kv, class Shape, bool kHasMasks>
class KvPipeline {
  using Traits = KvTraits<Kv>;
  using Element = typename Traits::Element;
  using Keys = StepKeys<Shape::kKeys, !kHasMasks>;

 public:
  using KeyTile = typename Traits::template KeyTile<Shape::kKeys, Shape::kChannels>;
  using ValueTile = typename Traits::template ValueTile<Shape::kKeys, Shape::kChannels>;
  static constexpr bool kLooksAhead = Traits::kStages == 2;
  static constexpr uint32_t kStageBytes = KeyTile::kBytes + ValueTile::kBytes;
  static constexpr uint32_t kBytes = Traits::kStages * kStageBytes;

  LANEWISE_DEVICE KvPipeline(const Problem& problem, const RowWork& work)
      : problem_(problem), work_(work), steps_(work, problem.map) {
    if constexpr (kIsE4M3<Kv>) {
      const bool are_vectors = Shape::kKind == Kernel::kPlainRows || has_vector_rows(problem.params);
      keys_.describe_rows(problem.params.head_size, are_vectors);
      values_.describe_rows(problem.params.head_size, are_vectors);
    }
    if constexpr (kKeepsAddresses) {
      const Keys first(problem, work, {work.others.begin, false});
      next_key_ = first.template first_row<Element, Copy<KeyTile>>(problem.params.k);
      next_value_ = first.template first_row<Element, Copy<ValueTile>>(problem.params.v);
    }
  }

  LANEWISE_DEVICE KeyTile keys() const { return {{stage_}}; }
  LANEWISE_DEVICE ValueTile values() const { return {{stage_ + KeyTile::kBytes}}; }
  LANEWISE_DEVICE bool has_step() const { return steps_.has(step()); }

  // Commits Traits::kStages groups of copies.
  LANEWISE_DEVICE void start() { start_step(stage_); }

  LANEWISE_DEVICE void await_step() { await(keys_, keys()); }

  // Gives the step that is about to be multiplied.
  LANEWISE_DEVICE Step before_scores() {
    const Step current = step();
    if (!kLooksAhead) start_values(0);
    if (kLooksAhead && kStartsEarly) start_step(kStageBytes - stage_);
    return current;
  }

  // With one stage, this is a barrier.
  LANEWISE_DEVICE void after_scores() {
    if (kLooksAhead && !kStartsEarly) start_step(kStageBytes - stage_);
    if (kLooksAhead) return;
    await(values_, values());
    take_step();
    if (!gpu::kCopiesHoldRegisters) start_keys(0);
  }

  LANEWISE_DEVICE void before_values() {
    if (!kLooksAhead && gpu::kCopiesHoldRegisters) start_keys(0);
  }

  LANEWISE_DEVICE void next() {
    if (kLooksAhead) stage_ = kStageBytes - stage_;
    await_step();
  }

 private:
  static_assert(!kLooksAhead || !gpu::kCopiesHoldRegisters);
  // Each step's addresses follow on from the last's. The 16-bit kernels have no registers to keep them in.
  static constexpr bool kKeepsAddresses = kLooksAhead && !kHasMasks;
  // Prefill is not bound by memory, and can work out its addresses while the scores are multiplied.
  static constexpr bool kStartsEarly = Shape::kKind != Kernel::kPlainRows;

  template <class Tile>
  using Copy = typename Traits::template Copy<Tile, Shape::kThreads, Shape::kKind == Kernel::kFewRows>;

  // The latest step whose copies have started, or are about to.
  LANEWISE_DEVICE Step step() const { return {first_, is_mixed_}; }

  LANEWISE_DEVICE void take_step() {
    const Step step = steps_.take();
    first_ = step.first;
    is_mixed_ = step.is_mixed;
  }

  // The barrier also means that every warp is done reading the tiles that are filled next.
  template <class Tile>
  LANEWISE_DEVICE static void await(Copy<Tile>& copy, Tile tile) {
    copy.finish(tile);
    gpu::wait_for_copies<0>();
    gpu::sync_block();
  }

  template <class Tile>
  LANEWISE_DEVICE void start_copy(Copy<Tile>& copy, Tile tile, const HeadRows& tensor, Element*& next) {
    const Keys keys(problem_, work_, step());
    if constexpr (kKeepsAddresses) {
      keys.template start_from<Kv>(next, copy, tile, tensor);
    } else {
      keys.template start<Kv>(copy, tile, tensor);
    }
    gpu::commit_copies();
  }

  LANEWISE_DEVICE void start_keys(uint32_t stage) {
    start_copy(keys_, KeyTile{{stage}}, problem_.params.k, next_key_);
  }

  LANEWISE_DEVICE void start_values(uint32_t stage) {
    start_copy(values_, ValueTile{{stage + KeyTile::kBytes}}, problem_.params.v, next_value_);
  }

  LANEWISE_DEVICE void start_step(uint32_t stage) {
    take_step();
    start_keys(stage);
    if (kLooksAhead) start_values(stage);
  }

  const Problem& problem_;
  const RowWork& work_;
  Steps<RowWork, Shape::kKeys, kHasMasks && !kIsE4M3<Kv>> steps_;
  int first_;
  bool is_mixed_;  // Apart, so that it stays a predicate.
  uint32_t stage_ = 0;
  Element *next_key_, *next_value_;
  Copy<KeyTile> keys_;
  Copy<ValueTile> values_;
};

}  // namespace lanewise::attention
