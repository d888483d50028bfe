// Sparse attention on the GPU. A block takes one query's heads as its rows, and gathers the list for them
// all.
//
// Sixteen rows of 512 sums are more than a warp's registers hold, so warps divide the channels too. Each
// multiplies its own part of the channels, they trade those partial scores, and all run the same softmax.
#pragma once

#include "attention/output.cuh"
#include "attention/sparse_params.h"

namespace lanewise::attention {

inline constexpr int kSparseWarps = 8, kSparseThreads = kSparseWarps * gpu::kLanes;
inline constexpr int kSliceChannels = 128, kSliceTiles = kSliceChannels / 16;

template <int kPartCount, int kKeyCount>
struct SparseShape {
  static constexpr int kParts = kPartCount, kRowWarps = kSparseWarps / kParts, kRows = 16 * kRowWarps;
  static constexpr int kPartChannels = kMaxSparseHeadSize / kParts, kSlices = kPartChannels / kSliceChannels;
  static constexpr int kKeys = kKeyCount, kKeyTiles = kKeys / 16, kStages = gpu::kCopiesHoldRegisters ? 1 : 2;

  using Tile = gpu::TwoWayTile<kKeys, kMaxSparseHeadSize>;
  using QueryTile = gpu::RowTile<kRows, kMaxSparseHeadSize>;
  using Scores = gpu::Accumulator[kKeyTiles];
  using Output = gpu::Accumulator[kSlices][kSliceTiles];

  static constexpr uint32_t kTrade = kStages * Tile::kBytes, kList = kTrade + kSparseThreads * sizeof(Scores);
  static constexpr uint32_t kEnd = kList + 2 * kSparseThreads * sizeof(int);
  static_assert(kSparseWarps * kSlabBytes <= kEnd);

  LANEWISE_DEVICE static int part() { return gpu::warp_id() / kRowWarps; }
  LANEWISE_DEVICE static int first_row() { return gpu::warp_id() % kRowWarps * 16; }
  LANEWISE_DEVICE static Tile tile(uint32_t step) { return {{step % kStages * Tile::kBytes}}; }

  // A run of a tile's channels is laid out as a tile of its own.
  template <class Whole>
  LANEWISE_DEVICE static gpu::RowTile<Whole::kLines, kPartChannels> own_part(Whole whole) {
    return {{whole.base + part() * (2 * Whole::kLines * kPartChannels)}};
  }
  LANEWISE_DEVICE static gpu::ColumnTile<kKeys, kSliceChannels> own_slice(Tile whole, int slice) {
    return {{whole.columns().base + (part() * kSlices + slice) * (2 * kKeys * kSliceChannels)}};
  }
};

// The block's entries of the list pass through a ring in shared memory, half of it at a time, so that no
// gather waits for its index.
template <class Shape>
struct ListRing {
  const SparseAttentionParams& params;
  const RowWork& work;

  // Entries count from the block's first.
  LANEWISE_DEVICE static int& row(uint32_t entry) {
    return gpu::shared_at<int>(Shape::kList)[entry % (2 * kSparseThreads)];
  }

  LANEWISE_DEVICE void fill_half(int first) const {
    const int entry = first + gpu::thread_id();
    row(entry) = entry < work.others.size() ? params.row_at(work.batch, work.others.begin + entry) : -1;
  }

  // A bit for each key of a step.
  LANEWISE_DEVICE static uint64_t present(int first) {
    uint64_t bits = 0;
    LANEWISE_UNROLL
    for (int key = 0; key < Shape::kKeys; key += gpu::kLanes) {
      const int own = key + gpu::lane_id();
      bits |= uint64_t{gpu::ballot(own < Shape::kKeys && row(first + own) >= 0)} << key;
    }
    return bits;
  }
};

// Adds the other parts' scores to a warp's own. Pairing them by XOR gives every part the same bits.
template <class Shape>
LANEWISE_DEVICE void trade_scores(typename Shape::Scores& scores) {
  using namespace gpu;
  using Quad = Run<float, 4>;
  constexpr int kQuads = Shape::kKeyTiles * Accumulator::kValues / 4;
  const auto quad_of = [](int other, int i) -> Quad& {
    return shared_at<Quad>(
        Shape::kTrade)[i * kSparseThreads + (thread_id() ^ other * Shape::kRowWarps * kLanes)];
  };
  LANEWISE_UNROLL
  for (int i = 0; i < kQuads; ++i) {
    Quad own;
    LANEWISE_UNROLL
    for (int j = 0; j < 4; ++j) own.values[j] = scores[i / 2].values[i % 2 * 4 + j];
    quad_of(0, i) = own;
  }
  sync_block();
  LANEWISE_UNROLL
  for (int i = 0; i < kQuads; ++i) {
    Quad others[Shape::kParts];
    LANEWISE_UNROLL
    for (int other = 1; other < Shape::kParts; ++other) others[other] = quad_of(other, i);
    LANEWISE_UNROLL
    for (int j = 0; j < 4; ++j) {
      float sum = scores[i / 2].values[i % 2 * 4 + j] + others[1].values[j];
      if constexpr (Shape::kParts == 4) sum += others[2].values[j] + others[3].values[j];
      scores[i / 2].values[i % 2 * 4 + j] = sum;
    }
  }
}

// `problem` has a sequence for each query, whose keys are the entries of its list. Products multiplies:
//   kQueries, take_queries()           where the queries are copied to, and what follows that copy
//   publish()                          for copies that have landed
//   start_scores(tile, scores)         this warp's part; if kIsAsynchronous, finish_scores must follow
//   add_values(tile, weights, output)
template <class T, class Shape, class Products>
LANEWISE_DEVICE void attend_to_list(const Problem& problem, const SparseAttentionParams& params,
                                    Partials partials) {
  using namespace gpu;
  follow_previous_kernel();
  const RowWork work(problem.params, problem.grid, Shape::kRows, Shape::kKeys);
  const int batch = work.batch / params.queries, entries = work.others.size();

  const typename Shape::QueryTile query_tile{{Products::kQueries}};
  TileCopy<typename Shape::QueryTile, kSparseThreads> queries;
  start_lines(queries, query_tile, params.head_size, [&](int line) {
    return Line{address_of(params.q, batch, work.batch % params.queries, work.first + line),
                line < work.lines};
  });
  commit_copies();
  const ListRing<Shape> list{params, work};
  list.fill_half(0);
  queries.finish(query_tile);
  sync_block();

  TileCopy<typename Shape::Tile, kSparseThreads> keys;
  const auto gather = [&](int first) {
    start_lines(keys, Shape::tile(first / Shape::kKeys), params.head_size, [&](int line) {
      const int row = list.row(first + line);
      return Line{address_of(params.kv, batch, row, 0), row >= 0};
    });
    commit_copies();
  };
  gather(0);
  Products products;
  products.take_queries();

  RunningSoftmax softmax;
  typename Shape::Output output = {};
  LANEWISE_NO_UNROLL
  for (int first = 0; first < entries; first += Shape::kKeys) {
    const typename Shape::Tile tile = Shape::tile(first / Shape::kKeys);
    if (Shape::kStages == 1) sync_block();
    keys.finish(tile);
    wait_for_copies<0>();
    Products::publish();
    sync_block();
    const auto prepare_next = [&] {
      if (first + Shape::kKeys < entries) gather(first + Shape::kKeys);
      if (first % kSparseThreads == 0) list.fill_half(first + kSparseThreads);
    };
    const uint64_t present = list.present(first);
    if (!Products::kIsAsynchronous || present == 0) prepare_next();
    if (present == 0) continue;

    typename Shape::Scores scores;
    products.start_scores(tile, scores);
    if constexpr (Products::kIsAsynchronous) {
      prepare_next();
      products.finish_scores(scores);
    }
    trade_scores<Shape>(scores);
    if (problem.scale.needs_pass) scale_scores(scores, problem.scale);
    if (present != ~uint64_t{0} >> (64 - Shape::kKeys)) {
      const uint64_t own = present >> Accumulator::column(0);
      for_each_value(scores, [&](float score, int j, int i) {
        return own >> (16 * j + Accumulator::column_step(i)) & 1 ? score : -kInfinity;
      });
    }
    const Rescale rescale = softmax.follow_max(scores, problem.scale.factor);
    LANEWISE_UNROLL
    for (auto& slice : output) rescale.apply(slice);
    Lhs weights[Shape::kKeyTiles];
    LANEWISE_UNROLL
    for (int j = 0; j < Shape::kKeyTiles; ++j)
      weights[j] = to_lhs<T>(softmax.weigh(scores[j], problem.scale.factor));
    products.add_values(tile, weights, output);
  }

  wait_for_copies<0>();
  sync_block();
  LANEWISE_UNROLL
  for (int slice = 0; slice < Shape::kSlices; ++slice) {
    write_rows<T, 1>(problem, work, partials, warp_id() * kSlabBytes, Shape::first_row(), softmax,
                     output[slice], (Shape::part() * Shape::kSlices + slice) * kSliceChannels);
  }
}

// Splits the lists if that fills the device, and launches.
template <auto kKernel, class Shape>
Status launch_sparse(const SparseAttentionParams& params, const gpu::Context& context, int shared_bytes,
                     int blocks_per_processor) {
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

  const int tiles = ceil_div(params.heads, Shape::kRows);
  const int64_t blocks = int64_t{lists.batch} * tiles;
  const int splits =
      gpu::choose_splits(blocks, blocks_per_processor * context.device.processors,
                         ceil_div(params.listed, Shape::kKeys), kMaxSplits, /*overhead=*/2, /*merge=*/3);
  const Problem problem{lists, {tiles, splits, params.heads}, ScoreScale(lists), {}};
  const Partials partials = allocate_partials(lists, splits, context);
  LANEWISE_TRY(gpu::launch<kKernel>(context, blocks * splits, kSparseThreads, shared_bytes, problem, params,
                                    partials));
  return merge_partials(lists, partials, splits, context);
}

Status launch_hopper_sparse(const SparseAttentionParams& params, const gpu::Context& context);

}  // namespace lanewise::attention
