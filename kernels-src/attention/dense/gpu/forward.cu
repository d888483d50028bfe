// Attention forward on the GPU's portable path.
//
// K and V each have one buffer in shared memory. V loads while the scores are computed, and the next K loads
// while V is multiplied.
#include "attention/dense/gpu/forward.cuh"

namespace lanewise::attention {

using namespace gpu;

template <int kChannels, Kernel kKernel>
struct Tiling {
  static constexpr TileShape kShape = tile_shape(kVendor, kKernel, kChannels);
  static constexpr int kRows = kShape.rows(), kKeys = kShape.keys, kThreads = kShape.threads();
  static constexpr int kKeyWarps = kShape.key_warps, kBlocks = kShape.blocks_per_sm;
  static constexpr int kRowTiles = kShape.warp_tiles, kKeyTiles = kKeys / 16 / kKeyWarps;  // Of one warp.
  static constexpr bool kQueriesInRegisters = kShape.queries_in_registers;
  static_assert(kKeyWarps == 1 || kShape.row_warps == 1);
};

// Waits for a tile's copy. The barrier also means that every warp is done reading the other tile.
template <class Copy, class Tile>
LANEWISE_DEVICE void await(Copy& copy, Tile tile) {
  copy.finish(tile);
  wait_for_copies<0>();
  sync_block();
}

template <class T, int kChannels, Kernel kKernel>
__global__ void LANEWISE_BLOCKS_OF((Tiling<kChannels, kKernel>::kThreads),
                                   (Tiling<kChannels, kKernel>::kBlocks))
    attention_tile(Problem problem, Partials partials) {
  using Shape = Tiling<kChannels, kKernel>;
  constexpr int kRowTiles = Shape::kRowTiles, kKeyTiles = Shape::kKeyTiles, kChannelTiles = kChannels / 16;
  constexpr bool kIsPlain = kKernel == Kernel::kPlainRows, kDecodes = kKernel == Kernel::kFewRows;
  const AttentionParams& params = problem.params;
  // Decoding is bound by memory, so prefetch keys before the PDL wait, while memory is idle. With a mask
  // there is little to overlap: the previous kernel is the short one that builds the tile map.
  if (kDecodes && kVendor == Vendor::kNvidia && !params.mask.data) {
    const SpeculativeRowWork speculative(params, problem.grid, Shape::kRows, Shape::kKeys);
    prefetch_keys<Shape::kThreads>(params, speculative, 3 * Shape::kKeys / 2);
  }
  pdl_wait_and_trigger();
  const RowWork work(params, problem.grid, Shape::kRows, Shape::kKeys);
  if (work.owned == 0) return;
  // The shuffle tells the compiler that the value is warp-uniform, which frees registers.
  const int warp_row =
      Shape::kKeyWarps > 1 ? 0 : (kIsPlain ? shuffle(warp_id(), 0) : warp_id()) * 16 * kRowTiles;
  const int warp_key = Shape::kKeyWarps > 1 ? warp_id() * 16 * kKeyTiles : 0;

  using KeyTile = KMajorTile<Shape::kKeys, kChannels>;
  using ValueTile = MnMajorTile<Shape::kKeys, kChannels>;
  const KeyTile key_tile{{0}};
  const ValueTile value_tile{{KeyTile::kBytes}};
  const KMajorTile<Shape::kRows, kChannels> query_tile{
      {Shape::kQueriesInRegisters ? 0 : 2 * KeyTile::kBytes}};
  TileCopy<KeyTile, Shape::kThreads, kDecodes> keys;
  TileCopy<ValueTile, Shape::kThreads, kDecodes> values;
  const auto start = [&](auto& copy, auto tile, const HeadRows& tensor, Step step) {
    StepKeys<Shape::kKeys, kIsPlain>(problem, work, step).start(copy, tile, tensor);
    commit_copies();
  };

  FragmentA queries[kRowTiles][kChannelTiles];
  const auto load_queries = [&](int c) {
    LANEWISE_UNROLL
    for (int r = 0; r < kRowTiles; ++r)
      queries[r][c] = query_tile.template load<FragmentA>(warp_row + 16 * r, 16 * c);
  };
  copy_owned_rows<Shape::kThreads>(query_tile, params.q, params.head_size, work);
  if constexpr (Shape::kQueriesInRegisters) {
    wait_for_copies<0>();
    sync_block();
    LANEWISE_UNROLL
    for (int c = 0; c < kChannelTiles; ++c) load_queries(c);
    sync_block();
  }
  Steps<RowWork, Shape::kKeys, !kIsPlain> steps(work, problem.map);
  Step step = steps.take();
  start(keys, key_tile, params.k, step);
  await(keys, key_tile);

  constexpr bool kRoundsAll = kIsPlain && kChannels == 128;  // It has no register to spare.
  OnlineSoftmax softmax[kRowTiles];
  Accumulator output[kRowTiles][kChannelTiles] = {};
  while (steps.has(step)) {
    start(values, value_tile, params.v, step);
    Accumulator scores[kRowTiles][kKeyTiles] = {};
    LANEWISE_UNROLL
    for (int c = 0; c < kChannelTiles; ++c) {
      if constexpr (!Shape::kQueriesInRegisters) load_queries(c);
      LANEWISE_UNROLL
      for (int j = 0; j < kKeyTiles; ++j) {
        const FragmentB key = key_tile.template load<FragmentB>(warp_key + 16 * j, 16 * c);
        LANEWISE_UNROLL
        for (int r = 0; r < kRowTiles; ++r) multiply_add<T>(scores[r][j], queries[r][c], key);
      }
      limit_lookahead();
    }
    await(values, value_tile);

    const Step current = step;
    step = steps.take();
    if (!kCopiesHoldRegisters) start(keys, key_tile, params.k, step);
    LANEWISE_UNROLL
    for (int r = 0; r < kRowTiles; ++r) {
      if (!kIsPlain && problem.scale.needs_pass) scale_scores(scores[r], problem.scale);
      if (current.is_mixed)
        mask_by_content(scores[r], problem, work, warp_row + 16 * r, current.first + warp_key);
      if (work.is_edge(current.first, Shape::kKeys))
        mask_by_position(scores[r], work, warp_row + 16 * r, current.first + warp_key);
      softmax[r].template update_max<kRoundsAll>(scores[r], problem.scale.factor).apply(output[r]);
    }
    if (kCopiesHoldRegisters) start(keys, key_tile, params.k, step);

    LANEWISE_UNROLL
    for (int j = 0; j < kKeyTiles; ++j) {
      FragmentA probs[kRowTiles];
      LANEWISE_UNROLL
      for (int r = 0; r < kRowTiles; ++r)
        probs[r] = to_fragment_a<T>(
            softmax[r].template exponentiate<kRoundsAll>(scores[r][j], problem.scale.factor));
      LANEWISE_UNROLL
      for (int c = 0; c < kChannelTiles; ++c) {
        const FragmentB value = value_tile.template load<FragmentB>(16 * c, warp_key + 16 * j);
        LANEWISE_UNROLL
        for (int r = 0; r < kRowTiles; ++r) multiply_add<T>(output[r][c], probs[r], value);
        if (c % 4 == 3) limit_lookahead();
      }
    }
    await(keys, key_tile);
  }

  LANEWISE_UNROLL
  for (int r = 0; r < kRowTiles; ++r) {
    write_rows<T, Shape::kKeyWarps, kIsPlain>(problem, work, partials, warp_id() * kStagingBytes,
                                              warp_row + 16 * r, softmax[r], output[r]);
  }
}

template <class T, int kChannels>
Status launch_tiles(const Problem& problem, const Plan& plan, Partials partials, const Context& context) {
  const auto run = [&](auto kernel) -> Status {
    constexpr Kernel kKernel = decltype(kernel)::value;
    if constexpr (!exists(kKernel, kVendor, kChannels)) {
      return {"the chosen attention kernel is not in this build"};
    } else if constexpr (kKernel == Kernel::kHopper) {
      return launch_hopper_forward(problem, plan, partials, context);
    } else {
      return launch<attention_tile<T, kChannels, kKernel>>(context, plan.blocks, plan.shape.threads(),
                                                           plan.shape.shared_bytes(), problem, partials);
    }
  };
  switch (plan.kernel) {
    case Kernel::kFewRows: return run(std::integral_constant<Kernel, Kernel::kFewRows>{});
    case Kernel::kManyRows: return run(std::integral_constant<Kernel, Kernel::kManyRows>{});
    case Kernel::kPlainRows: return run(std::integral_constant<Kernel, Kernel::kPlainRows>{});
    default: return run(std::integral_constant<Kernel, Kernel::kHopper>{});
  }
}

template <class T>
Status forward(const AttentionParams& params, const Context& context) {
  const Plan plan = choose(params, kVendor, context.device);
  Problem problem{
      params, {plan.tiles, plan.splits, params.query_heads / params.kv_heads}, ScoreScale(params), {}};
  LANEWISE_TRY(map_tiles(params, context, problem.map));
  const Partials partials = allocate_partials(params, plan.splits, context);
  LANEWISE_TRY(with_channels(params.head_size, [&](auto channels) {
    return launch_tiles<T, decltype(channels)::value>(problem, plan, partials, context);
  }));
  return merge_partials(params, partials, plan.splits, context);
}

}  // namespace lanewise::attention

namespace lanewise {

Status attention_forward(const AttentionParams& params, const gpu::Context& context) {
  return gpu::with_element_type(
      params.dtype, [&](auto type) { return attention::forward<decltype(type)>(params, context); });
}

}  // namespace lanewise
