// Attention forward on the GPU.
//
// Keys and values each have one buffer, and take turns: values arrive while the scores are computed, and the
// next keys while the values are used.
#include "attention/output.cuh"

namespace lanewise::attention {

using namespace gpu;

// Streams one KV head's keys, or its values, into a tile. What lies past the block's last key or the head
// size arrives as zeros, because a weight of zero would not cancel a NaN.
template <class Tile, int kThreads>
class TokenStream {
 public:
  LANEWISE_DEVICE TokenStream(Tile tile, const HeadRows& tensor, const BlockWork& work, int head_size)
      : tile_(tile), stride_(tensor.token_stride) {
    const int channel = Copy::piece() * kPieceElements;
    next_ = address_of(tensor, work.batch, work.keys.begin + Copy::line(0), work.kv_head) + channel;
    remaining_ = channel < head_size ? work.keys.size() - Copy::line(0) : 0;
  }

  LANEWISE_DEVICE void start(int tokens) {
    const uint16_t* from = next_;
    LANEWISE_UNROLL
    for (int i = 0; i < Copy::kPieces; ++i) {
      from = unhoisted(from);
      copy_.start(tile_, i, from, i * Copy::kLineStep < remaining_);
      from += Copy::kLineStep * stride_;
    }
    commit_copies();
    next_ += tokens * stride_;
    remaining_ -= tokens;
  }

  // Afterwards every warp is also done with the other tile.
  LANEWISE_DEVICE void finish() {
    copy_.finish(tile_);
    wait_for_copies<0>();
    sync_block();
  }

 private:
  using Copy = TileCopy<Tile, kThreads>;

  Tile tile_;
  Copy copy_;
  const uint16_t* next_;
  int64_t stride_;
  int remaining_;
};

template <int kThreads, class Tile>
LANEWISE_DEVICE void copy_queries(Tile tile, const AttentionParams& params, const BlockWork& work) {
  TileCopy<Tile, kThreads> copy;
  const int channel = copy.piece() * kPieceElements;
  LANEWISE_UNROLL
  for (int i = 0; i < copy.kPieces; ++i) {
    const Row row = work.locate(copy.line(i));
    copy.start(tile, i, address_of(params.q, work.batch, row.token, row.head) + channel,
               copy.line(i) < work.rows && channel < params.head_size);
  }
  commit_copies();
  copy.finish(tile);
}

template <int kKeyTiles>
LANEWISE_DEVICE void mask_scores(Accumulator (&scores)[kKeyTiles], const BlockWork& work, int first_row,
                                 int first_key) {
  LANEWISE_UNROLL
  for (int slot = 0; slot < Accumulator::kRowSlots; ++slot) {
    const Range visible =
        work.visible_keys(lesser(unhoisted(first_row + Accumulator::row(slot)), work.rows - 1));
    LANEWISE_UNROLL
    for (int tile = 0; tile < kKeyTiles; ++tile) {
      LANEWISE_UNROLL
      for (int i = 0; i < Accumulator::kValues; ++i) {
        if (Accumulator::slot_of(i) != slot) continue;
        const uint32_t past_first = first_key - visible.begin + 16 * tile + Accumulator::column(i);
        if (past_first >= static_cast<uint32_t>(visible.size())) scores[tile].values[i] = -kInfinity;
      }
    }
  }
}

template <int kChannels, bool kFewRows>
struct Tiling {
  static constexpr TileShape kShape = tile_shape(kVendor, kChannels, kFewRows);
  static constexpr int kRows = kShape.rows(), kKeys = kShape.keys, kThreads = kShape.threads();
  static constexpr int kKeyWarps = kShape.key_warps, kBlocks = kShape.blocks_per_processor;
  static constexpr int kRowTiles = kShape.warp_tiles, kKeyTiles = kKeys / 16 / kKeyWarps;  // Of one warp.
  static constexpr bool kQueriesInRegisters = kShape.queries_in_registers;
  static_assert(kKeyWarps == 1 || kShape.row_warps == 1);
};

template <class T, int kChannels, bool kFewRows>
__global__ void LANEWISE_BLOCKS_OF((Tiling<kChannels, kFewRows>::kThreads),
                                   (Tiling<kChannels, kFewRows>::kBlocks))
    attention_tile(AttentionParams params, Grid grid, ScoreScale scale, Partials partials) {
  using Shape = Tiling<kChannels, kFewRows>;
  constexpr int kRowTiles = Shape::kRowTiles, kKeyTiles = Shape::kKeyTiles, kChannelTiles = kChannels / 16;
  follow_previous_kernel();
  const BlockWork work(params, grid, Shape::kRows, Shape::kKeys);
  if (work.rows == 0) return;
  const int warp_row = Shape::kKeyWarps > 1 ? 0 : warp_id() * 16 * kRowTiles;
  const int warp_key = Shape::kKeyWarps > 1 ? warp_id() * 16 * kKeyTiles : 0;

  constexpr uint32_t kTokenBytes = 2 * Shape::kKeys * kChannels;
  const RowTile<Shape::kKeys, kChannels> key_tile{{0}};
  const ColumnTile<Shape::kKeys, kChannels> value_tile{{kTokenBytes}};
  const RowTile<Shape::kRows, kChannels> query_tile{{Shape::kQueriesInRegisters ? 0 : 2 * kTokenBytes}};
  TokenStream<RowTile<Shape::kKeys, kChannels>, Shape::kThreads> keys(key_tile, params.k, work,
                                                                      params.head_size);
  TokenStream<ColumnTile<Shape::kKeys, kChannels>, Shape::kThreads> values(value_tile, params.v, work,
                                                                           params.head_size);

  Lhs queries[kRowTiles][kChannelTiles];
  const auto load_queries = [&](int c) {
    LANEWISE_UNROLL
    for (int r = 0; r < kRowTiles; ++r)
      queries[r][c] = query_tile.template load<Lhs>(warp_row + 16 * r, 16 * c);
  };
  copy_queries<Shape::kThreads>(query_tile, params, work);
  if constexpr (Shape::kQueriesInRegisters) {
    wait_for_copies<0>();
    sync_block();
    LANEWISE_UNROLL
    for (int c = 0; c < kChannelTiles; ++c) load_queries(c);
    sync_block();
  }
  keys.start(Shape::kKeys);
  keys.finish();

  RunningSoftmax softmax[kRowTiles];
  Accumulator output[kRowTiles][kChannelTiles] = {};
  for (int first_key = work.keys.begin; first_key < work.keys.end; first_key += Shape::kKeys) {
    values.start(Shape::kKeys);
    Accumulator scores[kRowTiles][kKeyTiles] = {};
    LANEWISE_UNROLL
    for (int c = 0; c < kChannelTiles; ++c) {
      if constexpr (!Shape::kQueriesInRegisters) load_queries(c);
      LANEWISE_UNROLL
      for (int j = 0; j < kKeyTiles; ++j) {
        const Rhs key = key_tile.template load<Rhs>(warp_key + 16 * j, 16 * c);
        LANEWISE_UNROLL
        for (int r = 0; r < kRowTiles; ++r) multiply_add<T>(scores[r][j], queries[r][c], key);
      }
      limit_lookahead();
    }
    values.finish();

    keys.start(Shape::kKeys);
    if (scale.needs_pass) {
      LANEWISE_UNROLL
      for (int i = 0; i < kRowTiles * kKeyTiles * Accumulator::kValues; ++i) {
        Accumulator& tile =
            scores[i / Accumulator::kValues / kKeyTiles][i / Accumulator::kValues % kKeyTiles];
        tile.values[i % Accumulator::kValues] = scale.pass(tile.values[i % Accumulator::kValues]);
      }
    }
    if (work.needs_mask(first_key, Shape::kKeys)) {
      LANEWISE_UNROLL
      for (int r = 0; r < kRowTiles; ++r)
        mask_scores(scores[r], work, warp_row + 16 * r, first_key + warp_key);
    }
    LANEWISE_UNROLL
    for (int r = 0; r < kRowTiles; ++r) softmax[r].follow_max(scores[r], output[r], scale.factor);

    LANEWISE_UNROLL
    for (int j = 0; j < kKeyTiles; ++j) {
      Lhs weights[kRowTiles];
      LANEWISE_UNROLL
      for (int r = 0; r < kRowTiles; ++r)
        weights[r] = to_lhs<T>(softmax[r].weigh(scores[r][j], scale.factor));
      LANEWISE_UNROLL
      for (int c = 0; c < kChannelTiles; ++c) {
        const Rhs value = value_tile.template load<Rhs>(16 * c, warp_key + 16 * j);
        LANEWISE_UNROLL
        for (int r = 0; r < kRowTiles; ++r) multiply_add<T>(output[r][c], weights[r], value);
        if (c % 4 == 3) limit_lookahead();
      }
    }
    keys.finish();
  }

  LANEWISE_UNROLL
  for (int r = 0; r < kRowTiles; ++r) {
    write_rows<T, Shape::kKeyWarps>(params, work, partials, grid.splits, unhoisted(warp_row) + 16 * r,
                                    softmax[r], output[r]);
  }
}

template <class T, int kChannels>
Status launch_tiles(const AttentionParams& params, const Plan& plan, Partials partials,
                    const Context& context) {
  const Grid grid{plan.row_tiles, plan.splits, params.query_heads / params.kv_heads};
  const auto run =
      plan.few_rows
          ? launch<attention_tile<T, kChannels, has_few_rows_kernel(kVendor, kChannels)>, AttentionParams,
                   Grid, ScoreScale, Partials>
          : launch<attention_tile<T, kChannels, false>, AttentionParams, Grid, ScoreScale, Partials>;
  return run(context, plan.blocks, plan.shape.threads(), plan.shape.shared_bytes(), params, grid,
             ScoreScale(params), partials);
}

template <class T>
Status forward(const AttentionParams& params, const Context& context) {
  const Plan plan = choose(params, kVendor, context.device);
  const int64_t rows =
      int64_t{params.query_offsets.data ? 1 : params.batch} * params.query_heads * params.queries;
  Partials partials{};
  if (plan.splits > 1) {
    const int64_t parts = rows * plan.splits;
    partials.outputs = context.scratch.allocate<float>(parts * (params.head_size + 2));
    partials.sums = reinterpret_cast<ExpSum*>(partials.outputs + parts * params.head_size);
  }
  const int channels = plan.shape.channels;
  const auto run = channels == 64    ? launch_tiles<T, 64>
                   : channels == 128 ? launch_tiles<T, 128>
                                     : launch_tiles<T, 256>;
  LANEWISE_TRY(run(params, plan, partials, context));
  if (plan.splits == 1) return {};
  const int warps = lesser(ceil_div(plan.splits, 4), kMaxMergeWarps);
  return launch<attention_merge<T>>(context, rows, warps * kLanes, warps * kMergeWarpBytes, params, partials,
                                    plan.splits);
}

}  // namespace lanewise::attention

namespace lanewise {

Status attention_forward(const AttentionParams& params, const gpu::Context& context) {
  return gpu::with_element_type(
      params.dtype, [&](auto type) { return attention::forward<decltype(type)>(params, context); });
}

}  // namespace lanewise
