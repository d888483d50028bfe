// Attention forward on wgmma and TMA.
//
// One warpgroup copies keys and values, and two more each own 64 rows. A step's softmax runs while the tensor
// cores multiply the previous step's weights by its values.
#include "arch/hopper/tensor_map.cuh"
#include "arch/hopper/wgmma.cuh"
#include "attention/output.cuh"

namespace lanewise::attention {

using namespace gpu;

struct TensorMaps {
  TensorMap keys, values;
};

template <class T, int kChannels>
struct HopperForward {
  static constexpr TileShape kShape = tile_shape(kVendor, Kernel::kHopper, kChannels);
  static constexpr int kRows = kShape.rows(), kKeys = kShape.keys, kWarps = kShape.row_warps;
  static constexpr int kThreads = kWarpgroupThreads + kWarps * kLanes, kStages = 256 / kChannels;

  using QueryTile = RowTile<kRows, kChannels>;
  using KeyTile = RowTile<kKeys, kChannels>;
  using ValueTile = ColumnTile<kKeys, kChannels>;
  using Ring = StageRing<kStages>;

  static constexpr uint32_t kSlabs = QueryTile::kBytes + 2 * kStages * KeyTile::kBytes,
                            kRings = kSlabs + kWarps * kSlabBytes;
  static constexpr uint32_t kSharedBytes = kRings + 2 * Ring::kBytes + StageRing<1>::kBytes;

  LANEWISE_DEVICE static Ring key_ring() { return {kRings}; }
  LANEWISE_DEVICE static Ring value_ring() { return {kRings + Ring::kBytes}; }
  LANEWISE_DEVICE static StageRing<1> query_ring() { return {kRings + 2 * Ring::kBytes}; }
  LANEWISE_DEVICE static KeyTile key_tile(uint32_t turn) {
    return {{QueryTile::kBytes + turn % kStages * 2 * KeyTile::kBytes}};
  }
  LANEWISE_DEVICE static ValueTile value_tile(uint32_t turn) {
    return {{key_tile(turn).base + KeyTile::kBytes}};
  }

  LANEWISE_DEVICE static void copy(const Problem& problem, const TensorMaps& maps, const RowWork& work) {
    // TMA cannot leave out single keys, so irregular steps are copied piece by piece.
    const auto fill = [&](Ring ring, KeyTile tile, uint32_t turn, Step step, const HeadRows& tensor,
                          const TensorMap& map) {
      const StepKeys<kKeys> keys(problem, work, step);
      ring.wait_until_free(turn);
      if (map.is_usable && keys.is_regular()) {
        if (thread_id() == 0) map.copy(tile, work.batch, step.first, work.kv_head, ring, turn);
      } else {
        TileCopy<KeyTile, kWarpgroupThreads> pieces;
        keys.start(pieces, tile, tensor);
      }
      ring.mark_filled(turn);
    };
    Steps<RowWork, kKeys> steps(work, problem.map);
    // Keys run a step ahead of values, as they are used.
    Step previous{}, step = steps.take();
    for (uint32_t turn = 0;; ++turn) {
      if (steps.has(step)) fill(key_ring(), key_tile(turn), turn, step, problem.params.k, maps.keys);
      if (turn > 0)
        fill(value_ring(), {{value_tile(turn - 1).base}}, turn - 1, previous, problem.params.v, maps.values);
      if (!steps.has(step)) break;
      previous = step;
      step = steps.take();
    }
    commit_copies();
    wait_for_copies<0>();
  }

  LANEWISE_DEVICE static void attend(const Problem& problem, const RowWork& work, Partials partials,
                                     int warp) {
    constexpr int kKeyTiles = kKeys / 16, kChannelTiles = kChannels / 16;
    const QueryTile query_tile{{0}};
    copy_own_lines<kWarps * kLanes>(query_tile, problem.params.q, problem.params.head_size, work);
    query_ring().mark_filled(0);
    query_ring().wait_until_filled(0);
    Lhs queries[kChannelTiles], weights[kKeyTiles];
    LANEWISE_UNROLL
    for (int c = 0; c < kChannelTiles; ++c) queries[c] = query_tile.template load<Lhs>(16 * warp, 16 * c);

    RunningSoftmax softmax;
    Accumulator scores[kKeyTiles], output[kChannelTiles] = {};
    const auto start_scores = [&](uint32_t turn) {
      key_ring().wait_until_filled(turn);
      wgmma::publish_shared();
      wgmma::begin(queries);
      wgmma::multiply_add<T, false>(scores, queries[0], wgmma::describe(key_tile(turn), 0));
      LANEWISE_UNROLL
      for (int c = 1; c < kChannelTiles; ++c)
        wgmma::multiply_add<T>(scores, queries[c], wgmma::describe(key_tile(turn), 16 * c));
      wgmma::commit();
    };
    const auto start_output = [&](uint32_t turn) {
      value_ring().wait_until_filled(turn);
      wgmma::publish_shared();
      wgmma::begin(weights, output);
      LANEWISE_UNROLL
      for (int j = 0; j < kKeyTiles; ++j)
        wgmma::multiply_add<T>(output, weights[j], wgmma::describe(value_tile(turn), 16 * j));
      wgmma::commit();
    };
    const auto weigh_scores = [&](Step step) {
      if (problem.scale.needs_pass) scale_scores(scores, problem.scale);
      if (step.is_mixed) hide_by_content(scores, problem, work, 16 * warp, step.first);
      if (work.is_edge(step.first, kKeys)) hide_by_position(scores, work, 16 * warp, step.first);
      const Rescale rescale = softmax.follow_max(scores, problem.scale.factor);
      LANEWISE_UNROLL
      for (int j = 0; j < kKeyTiles; ++j) scores[j] = softmax.weigh(scores[j], problem.scale.factor);
      wgmma::pin(scores);
      return rescale;
    };
    const auto round_weights = [&] {
      LANEWISE_UNROLL
      for (int j = 0; j < kKeyTiles; ++j) weights[j] = to_lhs<T>(scores[j]);
    };

    Steps<RowWork, kKeys> steps(work, problem.map);
    if (Step step = steps.take(); steps.has(step)) {
      start_scores(0);
      wgmma::wait<0>(scores);
      key_ring().mark_free(0);
      weigh_scores(step);
      round_weights();
      uint32_t turn = 1;
#ifdef X_PP
      if (warp >= 4) asm volatile("bar.arrive 1, 256;");
#endif
      LANEWISE_NO_UNROLL
      for (step = steps.take(); steps.has(step); step = steps.take(), ++turn) {
#ifdef X_PP
        asm volatile("bar.sync %0, 256;" ::"r"(1 + warp / 4));
#endif
        start_scores(turn);
        start_output(turn - 1);
#ifdef X_PP
        asm volatile("bar.arrive %0, 256;" ::"r"(2 - warp / 4));
#endif
        wgmma::wait<1>(scores);
        key_ring().mark_free(turn);
        const Rescale rescale = weigh_scores(step);
        wgmma::wait<0>(output);
        value_ring().mark_free(turn - 1);
        rescale.apply(output);
        round_weights();
      }
      start_output(turn - 1);
      wgmma::wait<0>(output);
    }
    write_rows<T, 1>(problem, work, partials, kSlabs + warp * kSlabBytes, 16 * warp, softmax, output);
  }
};

template <class T, int kChannels>
__global__ void __launch_bounds__((HopperForward<T, kChannels>::kThreads), 1)
    attention_tile_hopper(const __grid_constant__ Problem problem, const __grid_constant__ TensorMaps maps,
                          Partials partials) {
#if LANEWISE_HAS_WGMMA
  using Forward = HopperForward<T, kChannels>;
  if (thread_id() == 0) {
    Forward::key_ring().initialize(kWarpgroupThreads, Forward::kWarps);
    Forward::value_ring().initialize(kWarpgroupThreads, Forward::kWarps);
    Forward::query_ring().initialize(Forward::kWarps * kLanes, 1);
    wgmma::publish_shared();
  }
  sync_block();
  follow_previous_kernel();
  const RowWork work(problem.params, problem.grid, Forward::kRows, Forward::kKeys);
  if (work.lines == 0) return;
  if (const int warp = warp_after_copiers(); warp < 0) {
    give_registers_down_to<56>();
    Forward::copy(problem, maps, work);
  } else {
    take_registers_up_to<224>();
    Forward::attend(problem, work, partials, warp);
  }
#endif
}

Status launch_hopper_forward(const Problem& problem, const Plan& plan, Partials partials,
                             const Context& context) {
  const AttentionParams& params = problem.params;
  const auto describe = [&](const HeadRows& tensor) {
    if (params.cache.page_table.data || params.keys < plan.shape.keys) return TensorMap{};
    return TensorMap::describe(
        tensor.data, {params.head_size, params.kv_heads, params.keys, is_packed(params) ? 1 : params.batch},
        {tensor.head_stride, tensor.token_stride, tensor.batch_stride}, plan.shape.keys);
  };
  const TensorMaps maps{describe(params.k), describe(params.v)};
  return with_element_type(params.dtype, [&](auto type) {
    const auto run = [&](auto channels) {
      using Forward = HopperForward<decltype(type), decltype(channels)::value>;
      return launch<attention_tile_hopper<decltype(type), decltype(channels)::value>>(
          context, plan.blocks, Forward::kThreads, Forward::kSharedBytes, problem, maps, partials);
    };
    return plan.shape.channels == 64 ? run(std::integral_constant<int, 64>{})
                                     : run(std::integral_constant<int, 128>{});
  });
}

}  // namespace lanewise::attention
