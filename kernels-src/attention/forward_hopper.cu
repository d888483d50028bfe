// Attention forward on wgmma and TMA.
//
// A block lasts for many tiles. One warpgroup copies, running ahead into the next tile, and each of the
// others owns 64 rows. A softmax always runs beside some product: the warpgroup's own previous one, or
// another's.
#include "arch/hopper/tensor_map.cuh"
#include "arch/hopper/wgmma.cuh"
#include "attention/output.cuh"

namespace lanewise::attention {

using namespace gpu;

struct TensorMaps {
  TensorMap keys, values;

  LANEWISE_DEVICE bool are_usable() const { return keys.is_usable && values.is_usable; }
};

template <class T, int kChannels>
struct HopperForward {
  static constexpr TileShape kShape = tile_shape(kVendor, Kernel::kHopper, kChannels);
  static constexpr int kRows = kShape.rows(), kKeys = kShape.keys, kWarps = kShape.row_warps;
  static constexpr int kThreads = kWarpgroupThreads + kWarps * kLanes, kStages = kChannels == 64 ? 3 : 2;
  static constexpr int kCopierRegisters = 56, kRegisters = kWarps == 8 ? 224 : 152;
  // Small heads spend as long on exponentials as on products, and have three warpgroups that take turns at
  // each. With two, each has the registers to overlap its own.
  static constexpr bool kTakesTurns = kWarps == 12;

  using QueryTile = RowTile<kRows, kChannels>;
  using KeyTile = RowTile<kKeys, kChannels>;
  using ValueTile = ColumnTile<kKeys, kChannels>;
  using Ring = StageRing<kStages>;

  static constexpr uint32_t kFirstStage = 2 * QueryTile::kBytes;
  static constexpr uint32_t kSlabs = kFirstStage + 2 * kStages * KeyTile::kBytes;
  static constexpr uint32_t kRings = kSlabs + kWarps * kSlabBytes;
  static constexpr uint32_t kSharedBytes = kRings + 2 * Ring::kBytes + StageRing<2>::kBytes;

  LANEWISE_DEVICE static Ring key_ring() { return {kRings}; }
  LANEWISE_DEVICE static Ring value_ring() { return {kRings + Ring::kBytes}; }
  LANEWISE_DEVICE static StageRing<2> query_ring() { return {kRings + 2 * Ring::kBytes}; }
  LANEWISE_DEVICE static QueryTile query_tile(uint32_t round) { return {{round % 2 * QueryTile::kBytes}}; }
  LANEWISE_DEVICE static KeyTile key_tile(uint32_t turn) {
    return {{kFirstStage + turn % kStages * 2 * KeyTile::kBytes}};
  }
  LANEWISE_DEVICE static ValueTile value_tile(uint32_t turn) {
    return {{key_tile(turn).base + KeyTile::kBytes}};
  }

  // Tiles come largest first, so dealing them back and forth evens out the blocks' work.
  template <class Visit>
  LANEWISE_DEVICE static void for_each_tile(const Problem& problem, uint32_t tiles, Visit visit) {
    LANEWISE_NO_UNROLL
    for (uint32_t lap = 0, round = 0;; ++lap) {
      const uint32_t index = lap * gridDim.x + (lap % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
      if (index >= tiles) return;
      const RowWork work(problem.params, problem.grid, kRows, kKeys, index);
      if (work.lines > 0) visit(work, round++);
    }
  }

  // `turn` counts the block's steps, over all its tiles.
  LANEWISE_DEVICE static void copy(const Problem& problem, const TensorMaps& maps, const RowWork& work,
                                   uint32_t round, uint32_t& turn) {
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
    query_ring().wait_until_free(round);
    copy_own_lines<kWarpgroupThreads>(query_tile(round), problem.params.q, problem.params.head_size, work);
    query_ring().mark_filled(round);
    Steps<RowWork, kKeys> steps(work, problem.map);
    for (Step step = steps.take(); steps.has(step); step = steps.take(), ++turn) {
      fill(key_ring(), key_tile(turn), turn, step, problem.params.k, maps.keys);
      fill(value_ring(), {{value_tile(turn).base}}, turn, step, problem.params.v, maps.values);
    }
  }

  LANEWISE_DEVICE static void attend(const Problem& problem, const TensorMaps& maps, const RowWork& work,
                                     Partials partials, int warp, uint32_t round, uint32_t& turn) {
    constexpr int kKeyTiles = kKeys / 16, kChannelTiles = kChannels / 16;
    const WarpgroupTurns<kWarps / 4> turns{warp / 4};
    const auto queries = [&](int c) { return wgmma::describe(query_tile(round), 16 * c, warp / 4 * 64); };

    RunningSoftmax softmax;
    Accumulator scores[kKeyTiles], output[kChannelTiles] = {};
    Lhs weights[kKeyTiles];
    // The tensor cores see at once what TMA wrote, so only other copies need the fence.
    const auto await = [&](Ring ring, uint32_t turn, Step step) {
      ring.wait_until_filled(turn);
      if (!maps.are_usable() || step.is_mixed || step.first + kKeys > work.others.end)
        wgmma::publish_shared();
    };
    const auto start_scores = [&] {
      wgmma::begin();
      wgmma::multiply_add<T, false>(scores, queries(0), wgmma::describe(key_tile(turn), 0));
      LANEWISE_UNROLL
      for (int c = 1; c < kChannelTiles; ++c) {
        wgmma::multiply_add<T>(scores, queries(c), wgmma::describe(key_tile(turn), 16 * c));
      }
      wgmma::commit();
    };
    const auto start_output = [&](Step previous) {
      await(value_ring(), turn - 1, previous);
      wgmma::begin(weights, output);
      LANEWISE_UNROLL
      for (int j = 0; j < kKeyTiles; ++j) {
        wgmma::multiply_add<T>(output, weights[j], wgmma::describe(value_tile(turn - 1), 16 * j));
      }
      wgmma::commit();
    };
    const auto weigh_scores = [&](Step step) {
      key_ring().mark_free(turn);
      if (problem.scale.needs_pass) scale_scores(scores, problem.scale);
      if (step.is_mixed) hide_by_content(scores, problem, work, 16 * warp, step.first);
      if (work.is_edge(step.first, kKeys)) hide_by_position(scores, work, 16 * warp, step.first);
      const Rescale rescale = softmax.follow_max(scores, problem.scale.factor);
      LANEWISE_UNROLL
      for (int j = 0; j < kKeyTiles; ++j) scores[j] = softmax.weigh(scores[j], problem.scale.factor);
      wgmma::pin(scores);
      return rescale;
    };
    const auto finish_output = [&] {
      wgmma::wait<0>(output);
      value_ring().mark_free(turn - 1);
    };
    const auto round_weights = [&] {
      LANEWISE_UNROLL
      for (int j = 0; j < kKeyTiles; ++j) weights[j] = to_lhs<T>(scores[j]);
    };

    Steps<RowWork, kKeys> steps(work, problem.map);
    Step previous = steps.take();
    query_ring().wait_until_filled(round);
    wgmma::publish_shared();
    if (steps.has(previous)) {
      await(key_ring(), turn, previous);
      start_scores();
      wgmma::wait<0>(scores);
      weigh_scores(previous);
      round_weights();
      ++turn;
      LANEWISE_NO_UNROLL
      for (Step step = steps.take(); steps.has(step); ++turn) {
        await(key_ring(), turn, step);
        if constexpr (kTakesTurns) {
          turns.take();
          start_output(previous);
          finish_output();
          start_scores();
          turns.pass();
          wgmma::wait<0>(scores);
        } else {
          start_scores();
          start_output(previous);
          wgmma::wait<1>(scores);
        }
        const Rescale rescale = weigh_scores(step);
        previous = step;
        // The branches in here keep ptxas from lifting the wait above the exponentials.
        step = steps.take();
        if (!kTakesTurns) finish_output();
        rescale.apply(output);
        round_weights();
      }
      start_output(previous);
      finish_output();
    }
    query_ring().mark_free(round);
    write_rows<T, 1>(problem, work, partials, kSlabs + warp * kSlabBytes, 16 * warp, softmax, output);
  }
};

template <class T, int kChannels>
__global__ void __launch_bounds__((HopperForward<T, kChannels>::kThreads), 1)
    attention_tile_hopper(const __grid_constant__ Problem problem, const __grid_constant__ TensorMaps maps,
                          Partials partials, uint32_t tiles) {
#if LANEWISE_HAS_WGMMA
  using Forward = HopperForward<T, kChannels>;
  if (thread_id() == 0) {
    Forward::key_ring().initialize(kWarpgroupThreads, Forward::kWarps);
    Forward::value_ring().initialize(kWarpgroupThreads, Forward::kWarps);
    Forward::query_ring().initialize(kWarpgroupThreads, Forward::kWarps);
    wgmma::publish_shared();
  }
  sync_block();
  follow_previous_kernel();
  uint32_t turn = 0;
  if (const int warp = warp_after_copiers(); warp < 0) {
    give_registers_down_to<Forward::kCopierRegisters>();
    Forward::for_each_tile(problem, tiles, [&](const RowWork& work, uint32_t round) {
      Forward::copy(problem, maps, work, round, turn);
    });
    commit_copies();
    wait_for_copies<0>();
  } else {
    take_registers_up_to<Forward::kRegisters>();
    if (Forward::kTakesTurns) WarpgroupTurns<Forward::kWarps / 4>{warp / 4}.start();
    Forward::for_each_tile(problem, tiles, [&](const RowWork& work, uint32_t round) {
      Forward::attend(problem, maps, work, partials, warp, round, turn);
    });
  }
#endif
}

Status launch_hopper_forward(const Problem& problem, const Plan& plan, Partials partials,
                             const Context& context) {
  if (plan.blocks > INT32_MAX) return {"the call has more tiles than the attention kernel can count"};
  const AttentionParams& params = problem.params;
  const auto describe = [&](const HeadRows& tensor) {
    if (params.cache.page_table.data || params.keys < plan.shape.keys) return TensorMap{};
    return TensorMap::describe(
        tensor.data, {params.head_size, params.kv_heads, params.keys, params.tensor_batch()},
        {tensor.head_stride, tensor.token_stride, tensor.batch_stride}, plan.shape.keys);
  };
  const TensorMaps maps{describe(params.k), describe(params.v)};
  return with_element_type(params.dtype, [&](auto type) {
    const auto run = [&](auto channels) {
      using Forward = HopperForward<decltype(type), decltype(channels)::value>;
      return launch<attention_tile_hopper<decltype(type), decltype(channels)::value>>(
          context, lesser<int64_t>(plan.blocks, context.device.processors), Forward::kThreads,
          Forward::kSharedBytes, problem, maps, partials, static_cast<uint32_t>(plan.blocks));
    };
    return plan.shape.channels == 64 ? run(std::integral_constant<int, 64>{})
                                     : run(std::integral_constant<int, 128>{});
  });
}

}  // namespace lanewise::attention
