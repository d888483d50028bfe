// The lightning indexer on the GPU.
//
// A block keeps its keys in registers as A fragments, and streams queries past them, 64 heads at a time.
// Heads are the accumulator's columns, so each lane weighs and sums its own, and only scores reach memory.
#pragma once

#include "arch/gpu.cuh"
#include "arch/row_copies.cuh"
#include "arch/waves.h"
#include "select/params.h"

namespace lanewise::select {

inline constexpr int kIndexerWarps = 4, kIndexerThreads = kIndexerWarps * gpu::kLanes;
inline constexpr int kStepRows = 16 * kIndexerWarps;  // Keys or heads in one pipeline step.
inline constexpr int kHeadTiles = kStepRows / 16;

template <int kChannelCount>
struct IndexerShape {
  static constexpr int kChannels = kChannelCount, kChannelTiles = kChannels / 16;
  // 16-key tiles for each warp. Their fragments take 128 registers.
  static constexpr int kKeyTiles = (gpu::kVendor == gpu::Vendor::kNvidia ? 512 : 256) / kChannels;
  static constexpr int kKeys = kKeyTiles * kStepRows;
  // Enough stages for all the keys to be in flight at once, since a decode step reads little else.
  static constexpr int kStages = gpu::kCopiesHoldRegisters ? 1 : kKeyTiles + 1;
  static constexpr int kStepsAhead = greater(kStages - 1, 1);

  using Tile = gpu::KMajorTile<kStepRows, kChannels>;
  using Keys = gpu::FragmentA[kKeyTiles][kChannelTiles];

  static constexpr uint32_t kSharedBytes = kStages * Tile::kBytes;
};

// The weights of a lane's own columns of one tile of heads.
struct OwnWeights {
  float values[gpu::Accumulator::kValues];
};

// The weights of a step's heads, spread over the lanes of each warp.
struct StepWeights {
  float spread[kStepRows / gpu::kLanes];

  LANEWISE_DEVICE StepWeights(const float* weights, int count) {
    LANEWISE_UNROLL
    for (int i = 0; i < kStepRows / gpu::kLanes; ++i) {
      const int head = i * gpu::kLanes + gpu::lane_id();
      spread[i] = head < count ? weights[head] : 0.0f;
    }
  }

  LANEWISE_DEVICE OwnWeights own(int first_head) const {
    using gpu::Accumulator, gpu::kLanes;
    const int first = gpu::opaque(Accumulator::column(0)) + first_head % kLanes;
    OwnWeights own;
    LANEWISE_UNROLL
    for (int i = 0; i < Accumulator::kValues; ++i) {
      // A lane's rows share their columns.
      own.values[i] = Accumulator::slot_of(i) > 0
                          ? own.values[i - 2]
                          : gpu::shuffle(spread[first_head / kLanes], first + Accumulator::column_step(i));
    }
    return own;
  }
};

// A lane's sums for one tile of keys.
struct KeySums {
  float slots[gpu::Accumulator::kRowSlots];

  // x + |x| is twice relu(x), in one instruction that also keeps a NaN.
  LANEWISE_DEVICE void add(const gpu::Accumulator& dots, const OwnWeights& weights) {
    LANEWISE_UNROLL
    for (int i = 0; i < dots.kValues; ++i) {
      float& sum = slots[dots.slot_of(i)];
      sum = fmaf(dots.values[i] + fabsf(dots.values[i]), weights.values[i], sum);
    }
  }
};

// Product has publish(), a fence that follows finished copies, and add(keys, tile, heads, weights, sums).
template <class Shape, class Product>
LANEWISE_DEVICE void score_keys(const IndexerParams& params, int splits) {
  using namespace gpu;
  using Tile = typename Shape::Tile;
  uint32_t block = blockIdx.x;
  const int first_key = take_digit(block, ceil_div(params.keys, Shape::kKeys)) * Shape::kKeys;
  const int share = ceil_div(params.queries, splits), first_query = take_digit(block, splits) * share;
  const int64_t batch = block, first_token = batch * params.queries + first_query;
  const int queries = lesser(share, params.queries - first_query);
  // Decoding is bound by memory, so prefetch the keys before the PDL wait, while memory is idle.
  const int warp_key = first_key + warp_id() * (Shape::kKeys / kIndexerWarps);
  if (params.key_stride == params.head_size && lane_id() == 0 && warp_key < params.keys) {
    prefetch(
        static_cast<const uint16_t*>(params.k) + batch * params.batch_stride + warp_key * params.key_stride,
        2 * params.head_size * lesser(Shape::kKeys / kIndexerWarps, params.keys - warp_key));
  }
  pdl_wait_and_trigger();
  if (queries <= 0) return;

  // A run of at most kStepRows heads, counted from the block's first query.
  struct Heads {
    int query, first;
  };
  const auto after = [&](Heads heads) {
    return heads.first + kStepRows < params.heads ? Heads{heads.query, heads.first + kStepRows}
                                                  : Heads{heads.query + 1, 0};
  };
  const auto count_of = [&](Heads heads) { return heads.query < queries ? params.heads - heads.first : 0; };
  const auto number_of = [&](Heads heads) {
    return (first_token + heads.query) * params.heads + heads.first;
  };
  const auto weights_of = [&](Heads heads) {
    return StepWeights(params.weights + number_of(heads), count_of(heads));
  };

  // The first steps load the keys, and the rest load heads.
  TileCopy<Tile, kIndexerThreads> copy;
  const auto tile_of = [](uint32_t step) { return Tile{{step % Shape::kStages * Tile::kBytes}}; };
  const auto start_rows = [&](uint32_t step, const void* data, int64_t offset, int64_t stride, int count) {
    uint16_t* first = static_cast<uint16_t*>(const_cast<void*>(data)) + offset;
    start_row_copies(copy, tile_of(step), params.head_size,
                     [&](int row) { return RowPointer{first + row * stride, row < count}; });
    commit_copies();
  };
  Heads coming{0, 0};
  const auto start_heads = [&](uint32_t step) {
    start_rows(step, params.q, number_of(coming) * params.head_size, params.head_size, count_of(coming));
    coming = after(coming);
  };
  const auto start = [&](int step) {
    if (step >= Shape::kKeyTiles) return start_heads(step);
    const int key = first_key + step * kStepRows;
    start_rows(step, params.k, batch * params.batch_stride + key * params.key_stride, params.key_stride,
               params.keys - key);
  };
  const auto await = [&](uint32_t step) {
    if (Shape::kStages == 1) sync_block();
    copy.finish(tile_of(step));
    wait_for_copies<Shape::kStepsAhead - 1>();
    Product::publish();
    sync_block();
  };

  LANEWISE_UNROLL
  for (int step = 0; step < Shape::kStepsAhead; ++step) start(step);
  StepWeights next_weights = weights_of({0, 0});
  typename Shape::Keys keys;
  LANEWISE_UNROLL
  for (int step = 0; step < Shape::kKeyTiles; ++step) {
    await(step);
    start(step + Shape::kStepsAhead);
    LANEWISE_UNROLL
    for (int c = 0; c < Shape::kChannelTiles; ++c)
      keys[step][c] = tile_of(step).template load<FragmentA>(16 * warp_id(), 16 * c);
  }

  KeySums sums[Shape::kKeyTiles] = {};
  Heads heads{0, 0};
  LANEWISE_NO_UNROLL
  for (uint32_t step = Shape::kKeyTiles; heads.query < queries; ++step, heads = after(heads)) {
    const int64_t token = first_token + heads.query;
    const int visible = params.visible_keys(token);
    const StepWeights weights = next_weights;
    await(step);
    start_heads(step + Shape::kStepsAhead);
    next_weights = weights_of(after(heads));
    if (first_key < visible) Product::add(keys, tile_of(step), count_of(heads), weights, sums);
    if (after(heads).query == heads.query) continue;

    const int own_key = opaque(first_key + 16 * warp_id() + Accumulator::row(0));
    float* scores = params.scores + token * params.keys + own_key;
    LANEWISE_UNROLL
    for (int i = 0; i < Shape::kKeyTiles * Accumulator::kRowSlots; ++i) {
      const int tile = i / Accumulator::kRowSlots, slot = i % Accumulator::kRowSlots;
      const int ahead = tile * kStepRows + 8 * slot;
      const float score = Accumulator::across_row(sums[tile].slots[slot], Sum{}) * (0.5f * params.scale);
      sums[tile].slots[slot] = 0.0f;
      if (Accumulator::column(0) == 0 && own_key + ahead < params.keys)
        scores[ahead] = own_key + ahead < visible ? score : -kInfinity;
    }
  }
  wait_for_copies<0>();
}

template <auto kKernel, class Shape>
Status launch_indexer(const IndexerParams& params, const gpu::Context& context) {
  constexpr int kBlocksPerSm = gpu::kVendor == gpu::Vendor::kNvidia ? 2 : 4;
  const int64_t blocks = int64_t{params.batch} * ceil_div(params.keys, Shape::kKeys);
  const int slots = kBlocksPerSm * context.device.sm_count;
  const int splits =
      gpu::choose_splits(blocks, slots, params.queries, 4 * slots, /*overhead=*/3, /*merge=*/0);
  return gpu::launch<kKernel>(context, blocks * splits, kIndexerThreads, Shape::kSharedBytes, params, splits);
}

Status launch_hopper_indexer(const IndexerParams& params, const gpu::Context& context);

}  // namespace lanewise::select
