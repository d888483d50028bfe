// Sparse attention on the GPU. A block takes one query's heads as its rows, and gathers their list once.
#pragma once

#include "attention/common/gpu/channel_parts.cuh"
#include "attention/sparse/params.h"

namespace lanewise::attention {

inline constexpr int kSparseWarps = 8, kSparseThreads = kSparseWarps * gpu::kLanes;
static_assert(kMaxSparseHeadSize == kWideChannels);

// One tile serves as a step's keys and as its values.
template <int kPartCount, int kKeyCount, int kWarps = kSparseWarps>
struct SparseShape : ChannelParts<kPartCount, kKeyCount, kWarps> {
  using Parts = ChannelParts<kPartCount, kKeyCount, kWarps>;
  using Parts::kKeys, Parts::kKeyTiles;
  using typename Parts::Output, typename Parts::Probs, typename Parts::Queries, typename Parts::Scores;
  using Tile = gpu::TwoWayTile<kKeys, kWideChannels>;
  static constexpr int kStages = gpu::kCopiesHoldRegisters ? 1 : 2;

  LANEWISE_DEVICE explicit SparseShape(int warp) : Parts{warp} {}

  LANEWISE_DEVICE static Tile tile(uint32_t step) { return {{step % kStages * Tile::kBytes}}; }

  // One step of the online softmax. `present` has a bit for each key. The first step has nothing to rescale.
  template <class T>
  LANEWISE_DEVICE static void exponentiate(Scores& scores, uint64_t present, const ScoreScale& scale,
                                           OnlineSoftmax& softmax, Output& output, Probs& probs,
                                           bool is_first = false) {
    using gpu::Accumulator;
    if (scale.needs_pass) for_each_value(scores, [&](float dot, int, int) { return dot * scale.before; });
    if (present != ~uint64_t{0} >> (64 - kKeys)) {
      const uint64_t own = present >> Accumulator::column(0);
      for_each_value(scores, [&](float score, int j, int i) {
        return own >> (16 * j + Accumulator::column_step(i)) & 1 ? score : -gpu::kInfinity;
      });
    }
    const Rescale rescale = softmax.update_max(scores, scale.factor);
    LANEWISE_UNROLL
    for (auto& slice : output) {
      if (!is_first) rescale.apply(slice);
    }
    LANEWISE_UNROLL
    for (int j = 0; j < kKeyTiles; ++j)
      probs[j] = gpu::to_fragment_a<T>(softmax.exponentiate(scores[j], scale.factor));
  }

  // A whole step on the portable multiply. Scores are traded at offset `room`, across a block-wide barrier.
  template <class T, uint32_t kWarpBytes>
  LANEWISE_DEVICE void attend(const Queries& queries, Tile keys, uint64_t present, const ScoreScale& scale,
                              uint32_t room, OnlineSoftmax& softmax, Output& output,
                              bool is_first = false) const {
    Scores scores = {};
    this->template multiply_keys<T>(queries, keys, scores);
    this->template trade<kWarpBytes>(scores, room, [] { gpu::sync_block(); });
    Probs probs;
    exponentiate<T>(scores, present, scale, softmax, output, probs, is_first);
    this->template multiply_values<T>(probs, keys.columns(), output);
  }
};

// Sparse attention reuses dense attention's schedule: each query is a sequence of its own, whose rows are its
// heads and whose keys are the entries of its list. See as_attention.

LANEWISE_DEVICE RowPointer head_pointer(const SparseAttentionParams& params, const RowWork& work,
                                        int tile_row) {
  uint32_t batch = work.batch;
  const int query = take_digit(batch, params.queries);
  return {gpu::opaque(address_of(params.q, batch, query, work.first + tile_row)), tile_row < work.owned};
}

// Entries count from the block's first. Gives -1 for one that is skipped.
LANEWISE_DEVICE int listed_row(const SparseAttentionParams& params, const RowWork& work, int entry) {
  return entry < work.others.size() ? params.row_at(work.batch, work.others.begin + entry) : -1;
}

// One step's list entries, two in each lane, for a step of 33 to 64 keys. They are kept as raw words, so that
// nothing waits for their loads until row() is called.
template <int kKeys, gpu::Reading kReading = gpu::Reading::kAfterWait>
class StepEntries {
 public:
  LANEWISE_DEVICE StepEntries(const SparseAttentionParams& params, const RowWork& work, int first)
      : count_(lesser(work.others.size() - first, kKeys)), rows_(params.rows) {
    const int64_t start = int64_t{work.batch} * params.listed + work.others.begin + first;
    LANEWISE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const auto* words =
          static_cast<const uint32_t*>(params.indices.address(start + lesser(entry(half), count_ - 1)));
      low_words_[half] = gpu::read<kReading>(words);
      high_words_[half] = params.indices.is_int64 ? gpu::read<kReading>(words + 1) : 0;
    }
  }

  // Gives -1 for an entry that is skipped.
  LANEWISE_DEVICE int row(int half) const {
    const bool is_row = entry(half) < count_ && high_words_[half] == 0 && low_words_[half] < rows_;
    return is_row ? static_cast<int>(low_words_[half]) : -1;
  }

 private:
  LANEWISE_DEVICE static int entry(int half) { return half * gpu::kLanes + gpu::lane_id(); }

  int count_;
  uint32_t rows_, low_words_[2], high_words_[2];
};

class StepRows {
 public:
  template <class Entries>
  LANEWISE_DEVICE explicit StepRows(const Entries& entries) : low_(entries.row(0)), high_(entries.row(1)) {}

  LANEWISE_DEVICE bool differ_from(StepRows other) const {
    return gpu::any_lane(low_ != other.low_ || high_ != other.high_);
  }

  LANEWISE_DEVICE uint64_t present() const {
    return gpu::ballot(low_ >= 0) | uint64_t{gpu::ballot(high_ >= 0)} << gpu::kLanes;
  }

  // The row of kv for one of the step's keys. A warp's arguments must be all below 32, or none.
  LANEWISE_DEVICE int operator()(int tile_row) const {
    return gpu::shuffle(tile_row < gpu::kLanes ? low_ : high_, tile_row % gpu::kLanes);
  }

 private:
  int low_, high_;
};

LANEWISE_DEVICE RowPointer listed_pointer(const SparseAttentionParams& params, const RowWork& work, int row) {
  return {gpu::opaque(address_of(params.kv, work.batch / params.queries, row, 0)), row >= 0};
}

template <class Copy, class Tile, class RowAt>
LANEWISE_DEVICE void start_rows(Copy& copy, Tile tile, const SparseAttentionParams& params,
                                const RowWork& work, RowAt row_at) {
  gpu::start_row_copies(copy, tile, params.head_size,
                        [&](int tile_row) { return listed_pointer(params, work, row_at(tile_row)); });
}

inline AttentionParams as_attention(const SparseAttentionParams& params) {
  AttentionParams lists{};
  lists.dtype = params.dtype;
  lists.out = {params.out.data, params.out.token_stride, 0, params.out.head_stride};
  lists.batch = params.batch * params.queries;
  lists.queries = lists.kv_heads = 1;
  lists.keys = params.listed;
  lists.query_heads = params.heads;
  lists.head_size = params.head_size;
  lists.scale = params.scale;
  lists.window_left = lists.window_right = -1;
  lists.sinks = params.sinks;
  return lists;
}

// Splits the lists if that fills the device's `slots`, and calls launch(problem, partials, tiles).
template <class Shape, class Launch>
Status run_sparse(const SparseAttentionParams& params, const gpu::Context& context, int slots,
                  Launch launch) {
  const AttentionParams lists = as_attention(params);
  const int tiles = ceil_div(params.heads, Shape::kRows);
  const int64_t blocks = int64_t{lists.batch} * tiles;
  const int splits = gpu::choose_splits(blocks, slots, ceil_div(params.listed, Shape::kKeys), kMaxSplits,
                                        /*overhead=*/2, /*merge=*/3);
  const Partials partials = allocate_partials(lists, splits, context);
  LANEWISE_TRY(launch(Problem{lists, {tiles, splits, params.heads}, ScoreScale(lists), {}}, partials,
                      blocks * splits));
  return merge_partials(lists, partials, splits, context);
}

Status launch_hopper_sparse(const SparseAttentionParams& params, const gpu::Context& context);

bool suits_sparse_decode(const SparseAttentionParams& params, const gpu::Device& device);
Status launch_sparse_decode(const SparseAttentionParams& params, const gpu::Context& context);

}  // namespace lanewise::attention
