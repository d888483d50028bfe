// The lightning indexer on the GPU.
//
// A block keeps its keys in registers, as the rows of a product, and streams queries past them, 64 heads at a
// time. Heads are the columns, so a lane weighs and sums its own, and only the scores reach memory.
#pragma once

#include "arch/gpu.cuh"
#include "arch/waves.h"
#include "attention/lines.cuh"
#include "select/params.h"

namespace lanewise::select {

inline constexpr int kIndexerWarps = 4, kIndexerThreads = kIndexerWarps * gpu::kLanes;
inline constexpr int kTurnLines = 16 * kIndexerWarps;  // Keys or heads in one turn of the pipeline.
inline constexpr int kHeadTiles = kTurnLines / 16;

template <int kChannelCount>
struct IndexerShape {
  static constexpr int kChannels = kChannelCount, kChannelTiles = kChannels / 16;
  // Of each warp. They take 128 registers.
  static constexpr int kKeyTiles = (gpu::kVendor == gpu::Vendor::kNvidia ? 512 : 256) / kChannels;
  static constexpr int kKeys = kKeyTiles * kTurnLines;
  // All the keys are in flight at once, because they are all that decoding reads.
  static constexpr int kStages = gpu::kCopiesHoldRegisters ? 1 : kKeyTiles + 1;
  static constexpr int kTurnsAhead = greater(kStages - 1, 1);

  using Tile = gpu::RowTile<kTurnLines, kChannels>;
  using Keys = gpu::Lhs[kKeyTiles][kChannelTiles];

  static constexpr uint32_t kSharedBytes = kStages * Tile::kBytes;
};

// The weights of a lane's own columns of one tile of heads.
struct OwnWeights {
  float values[gpu::Accumulator::kValues];
};

// The weights of a turn's heads, dealt over the lanes of each warp.
struct TurnWeights {
  float dealt[kTurnLines / gpu::kLanes];

  LANEWISE_DEVICE TurnWeights(const float* weights, int count) {
    LANEWISE_UNROLL
    for (int i = 0; i < kTurnLines / gpu::kLanes; ++i) {
      const int head = i * gpu::kLanes + gpu::lane_id();
      dealt[i] = head < count ? weights[head] : 0.0f;
    }
  }

  LANEWISE_DEVICE OwnWeights own(int first_head) const {
    using gpu::Accumulator, gpu::kLanes;
    const int first = gpu::unhoisted(Accumulator::column(0)) + first_head % kLanes;
    OwnWeights own;
    LANEWISE_UNROLL
    for (int i = 0; i < Accumulator::kValues; ++i) {
      // A lane's rows share their columns.
      own.values[i] = Accumulator::slot_of(i) > 0
                          ? own.values[i - 2]
                          : gpu::shuffle(dealt[first_head / kLanes], first + Accumulator::column_step(i));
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

// Product has publish(), for copies that have landed, and add(keys, tile, heads, weights, sums).
template <class Shape, class Product>
LANEWISE_DEVICE void score_keys(const IndexerParams& params, int splits) {
  using namespace gpu;
  using attention::Line;
  using Tile = typename Shape::Tile;
  uint32_t block = blockIdx.x;
  const int first_key = take_digit(block, ceil_div(params.keys, Shape::kKeys)) * Shape::kKeys;
  const int share = ceil_div(params.queries, splits), first_query = take_digit(block, splits) * share;
  const int64_t batch = block, first_token = batch * params.queries + first_query;
  const int queries = lesser(share, params.queries - first_query);
  // Decoding is bound by memory, which would stand idle while the previous kernel drains.
  const int warp_key = first_key + warp_id() * (Shape::kKeys / kIndexerWarps);
  if (params.key_stride == params.head_size && lane_id() == 0 && warp_key < params.keys) {
    prefetch(
        static_cast<const uint16_t*>(params.k) + batch * params.batch_stride + warp_key * params.key_stride,
        2 * params.head_size * lesser(Shape::kKeys / kIndexerWarps, params.keys - warp_key));
  }
  follow_previous_kernel();
  if (queries <= 0) return;

  // A run of at most kTurnLines heads, counted from the block's first query.
  struct Heads {
    int query, first;
  };
  const auto after = [&](Heads heads) {
    return heads.first + kTurnLines < params.heads ? Heads{heads.query, heads.first + kTurnLines}
                                                   : Heads{heads.query + 1, 0};
  };
  const auto count_of = [&](Heads heads) { return heads.query < queries ? params.heads - heads.first : 0; };
  const auto number_of = [&](Heads heads) {
    return (first_token + heads.query) * params.heads + heads.first;
  };
  const auto weights_of = [&](Heads heads) {
    return TurnWeights(params.weights + number_of(heads), count_of(heads));
  };

  // The first turns bring the keys, and the rest bring heads.
  TileCopy<Tile, kIndexerThreads> copy;
  const auto tile_of = [](uint32_t turn) { return Tile{{turn % Shape::kStages * Tile::kBytes}}; };
  const auto start_lines = [&](uint32_t turn, const void* data, int64_t offset, int64_t stride, int count) {
    uint16_t* first = static_cast<uint16_t*>(const_cast<void*>(data)) + offset;
    attention::start_lines(copy, tile_of(turn), params.head_size,
                           [&](int line) { return Line{first + line * stride, line < count}; });
    commit_copies();
  };
  Heads coming{0, 0};
  const auto start_heads = [&](uint32_t turn) {
    start_lines(turn, params.q, number_of(coming) * params.head_size, params.head_size, count_of(coming));
    coming = after(coming);
  };
  const auto start = [&](int turn) {
    if (turn >= Shape::kKeyTiles) return start_heads(turn);
    const int key = first_key + turn * kTurnLines;
    start_lines(turn, params.k, batch * params.batch_stride + key * params.key_stride, params.key_stride,
                params.keys - key);
  };
  const auto await = [&](uint32_t turn) {
    if (Shape::kStages == 1) sync_block();
    copy.finish(tile_of(turn));
    wait_for_copies<Shape::kTurnsAhead - 1>();
    Product::publish();
    sync_block();
  };

  LANEWISE_UNROLL
  for (int turn = 0; turn < Shape::kTurnsAhead; ++turn) start(turn);
  TurnWeights next_weights = weights_of({0, 0});
  typename Shape::Keys keys;
  LANEWISE_UNROLL
  for (int turn = 0; turn < Shape::kKeyTiles; ++turn) {
    await(turn);
    start(turn + Shape::kTurnsAhead);
    LANEWISE_UNROLL
    for (int c = 0; c < Shape::kChannelTiles; ++c)
      keys[turn][c] = tile_of(turn).template load<Lhs>(16 * warp_id(), 16 * c);
  }

  KeySums sums[Shape::kKeyTiles] = {};
  Heads heads{0, 0};
  LANEWISE_NO_UNROLL
  for (uint32_t turn = Shape::kKeyTiles; heads.query < queries; ++turn, heads = after(heads)) {
    const int64_t token = first_token + heads.query;
    const int visible = params.visible_keys(token);
    const TurnWeights weights = next_weights;
    await(turn);
    start_heads(turn + Shape::kTurnsAhead);
    next_weights = weights_of(after(heads));
    if (first_key < visible) Product::add(keys, tile_of(turn), count_of(heads), weights, sums);
    if (after(heads).query == heads.query) continue;

    const int own_key = unhoisted(first_key + 16 * warp_id() + Accumulator::row(0));
    float* scores = params.scores + token * params.keys + own_key;
    LANEWISE_UNROLL
    for (int i = 0; i < Shape::kKeyTiles * Accumulator::kRowSlots; ++i) {
      const int tile = i / Accumulator::kRowSlots, slot = i % Accumulator::kRowSlots;
      const int ahead = tile * kTurnLines + 8 * slot;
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
  constexpr int kBlocksPerProcessor = gpu::kVendor == gpu::Vendor::kNvidia ? 2 : 4;
  const int64_t blocks = int64_t{params.batch} * ceil_div(params.keys, Shape::kKeys);
  const int slots = kBlocksPerProcessor * context.device.processors;
  const int splits =
      gpu::choose_splits(blocks, slots, params.queries, 4 * slots, /*overhead=*/3, /*merge=*/0);
  return gpu::launch<kKernel>(context, blocks * splits, kIndexerThreads, Shape::kSharedBytes, params, splits);
}

Status launch_hopper_indexer(const IndexerParams& params, const gpu::Context& context);

}  // namespace lanewise::select
