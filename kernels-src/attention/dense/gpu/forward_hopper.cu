// Attention forward on wgmma and TMA.
//
// Blocks are persistent. A producer warpgroup copies, and runs ahead into the next tile. Each consumer
// warpgroup owns 64 rows. A softmax always overlaps some multiply: its own warpgroup's previous one, or
// another warpgroup's.
#include "arch/hopper/tensor_map.cuh"
#include "arch/hopper/wgmma.cuh"
#include "attention/dense/gpu/forward.cuh"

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
  static constexpr int kProducerRegisters = 56, kRegisters = kWarps == 8 ? 224 : 152;
  // Small heads spend as long on exponentials as on multiplies, so three consumer warpgroups play ping-pong.
  // Larger heads have two, each with enough registers to overlap its own softmax and multiply.
  static constexpr bool kPingPongs = kWarps == 12;

  using QueryTile = KMajorTile<kRows, kChannels>;
  using KeyTile = KMajorTile<kKeys, kChannels>;
  using ValueTile = MnMajorTile<kKeys, kChannels>;
  using Ring = StageRing<kStages>;

  static constexpr uint32_t kFirstStage = 2 * QueryTile::kBytes;
  static constexpr uint32_t kStaging = kFirstStage + 2 * kStages * KeyTile::kBytes;
  static constexpr uint32_t kRings = kStaging + kWarps * kStagingBytes;
  static constexpr uint32_t kSharedBytes = kRings + 2 * Ring::kBytes + StageRing<2>::kBytes;

  LANEWISE_DEVICE static Ring key_ring() { return {kRings}; }
  LANEWISE_DEVICE static Ring value_ring() { return {kRings + Ring::kBytes}; }
  LANEWISE_DEVICE static StageRing<2> query_ring() { return {kRings + 2 * Ring::kBytes}; }
  LANEWISE_DEVICE static QueryTile query_tile(uint32_t tiles_done) {
    return {{tiles_done % 2 * QueryTile::kBytes}};
  }
  LANEWISE_DEVICE static KeyTile key_tile(uint32_t iteration) {
    return {{kFirstStage + iteration % kStages * 2 * KeyTile::kBytes}};
  }
  LANEWISE_DEVICE static ValueTile value_tile(uint32_t iteration) {
    return {{key_tile(iteration).base + KeyTile::kBytes}};
  }

  // Tiles are ordered longest first, so assigning them in a zigzag balances the blocks' work.
  template <class Visit>
  LANEWISE_DEVICE static void for_each_tile(const Problem& problem, uint32_t tiles, Visit visit) {
    LANEWISE_NO_UNROLL
    for (uint32_t lap = 0, tiles_done = 0;; ++lap) {
      const uint32_t index = lap * gridDim.x + (lap % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
      if (index >= tiles) return;
      const RowWork work(problem.params, problem.grid, kRows, kKeys, index);
      if (work.owned > 0) visit(work, tiles_done++);
    }
  }

  // `iteration` counts the block's steps, over all its tiles.
  LANEWISE_DEVICE static void copy(const Problem& problem, const TensorMaps& maps, const RowWork& work,
                                   uint32_t tiles_done, uint32_t& iteration) {
    // TMA cannot skip single keys, so an irregular step is copied with cp.async.
    const auto fill = [&](Ring ring, KeyTile tile, uint32_t iteration, Step step, const HeadRows& tensor,
                          const TensorMap& map) {
      const StepKeys<kKeys> keys(problem, work, step);
      ring.wait_until_empty(iteration);
      if (map.is_usable && keys.is_regular()) {
        if (thread_id() == 0) map.copy(tile, work.batch, step.first, work.kv_head, ring, iteration);
      } else {
        TileCopy<KeyTile, kWarpgroupThreads> tile_copy;
        keys.start(tile_copy, tile, tensor);
      }
      ring.mark_full(iteration);
    };
    query_ring().wait_until_empty(tiles_done);
    copy_owned_rows<kWarpgroupThreads>(query_tile(tiles_done), problem.params.q, problem.params.head_size,
                                       work);
    query_ring().mark_full(tiles_done);
    Steps<RowWork, kKeys> steps(work, problem.map);
    for (Step step = steps.take(); steps.has(step); step = steps.take(), ++iteration) {
      fill(key_ring(), key_tile(iteration), iteration, step, problem.params.k, maps.keys);
      fill(value_ring(), {{value_tile(iteration).base}}, iteration, step, problem.params.v, maps.values);
    }
  }

  LANEWISE_DEVICE static void attend(const Problem& problem, const TensorMaps& maps, const RowWork& work,
                                     Partials partials, int warp, uint32_t tiles_done, uint32_t& iteration) {
    constexpr int kKeyTiles = kKeys / 16, kChannelTiles = kChannels / 16;
    const PingPong<kWarps / 4> ping_pong{warp / 4};
    const auto queries = [&](int c) {
      return wgmma::describe(query_tile(tiles_done), 16 * c, warp / 4 * 64);
    };

    OnlineSoftmax softmax;
    Accumulator scores[kKeyTiles], output[kChannelTiles] = {};
    FragmentA probs[kKeyTiles];
    // Only cp.async's writes need the proxy fence. TMA's do not.
    const auto await = [&](Ring ring, uint32_t iteration, Step step) {
      ring.wait_until_full(iteration);
      if (!maps.are_usable() || step.is_mixed || step.first + kKeys > work.others.end)
        wgmma::fence_async_proxy();
    };
    const auto start_scores = [&] {
      wgmma::begin();
      wgmma::multiply_add<T, false>(scores, queries(0), wgmma::describe(key_tile(iteration), 0));
      LANEWISE_UNROLL
      for (int c = 1; c < kChannelTiles; ++c) {
        wgmma::multiply_add<T>(scores, queries(c), wgmma::describe(key_tile(iteration), 16 * c));
      }
      wgmma::commit();
    };
    const auto start_output = [&](Step previous) {
      await(value_ring(), iteration - 1, previous);
      wgmma::begin(probs, output);
      LANEWISE_UNROLL
      for (int j = 0; j < kKeyTiles; ++j) {
        wgmma::multiply_add<T>(output, probs[j], wgmma::describe(value_tile(iteration - 1), 16 * j));
      }
      wgmma::commit();
    };
    const auto softmax_scores = [&](Step step) {
      key_ring().mark_empty(iteration);
      if (problem.scale.needs_pass) scale_scores(scores, problem.scale);
      if (step.is_mixed) mask_by_content(scores, problem, work, 16 * warp, step.first);
      if (work.is_edge(step.first, kKeys)) mask_by_position(scores, work, 16 * warp, step.first);
      const Rescale rescale = softmax.update_max(scores, problem.scale.factor);
      LANEWISE_UNROLL
      for (int j = 0; j < kKeyTiles; ++j) scores[j] = softmax.exponentiate(scores[j], problem.scale.factor);
      wgmma::pin(scores);
      return rescale;
    };
    const auto finish_output = [&] {
      wgmma::wait<0>(output);
      value_ring().mark_empty(iteration - 1);
    };
    const auto round_probs = [&] {
      LANEWISE_UNROLL
      for (int j = 0; j < kKeyTiles; ++j) probs[j] = to_fragment_a<T>(scores[j]);
    };

    Steps<RowWork, kKeys> steps(work, problem.map);
    Step previous = steps.take();
    query_ring().wait_until_full(tiles_done);
    wgmma::fence_async_proxy();
    if (steps.has(previous)) {
      await(key_ring(), iteration, previous);
      start_scores();
      wgmma::wait<0>(scores);
      softmax_scores(previous);
      round_probs();
      ++iteration;
      LANEWISE_NO_UNROLL
      for (Step step = steps.take(); steps.has(step); ++iteration) {
        await(key_ring(), iteration, step);
        if constexpr (kPingPongs) {
          ping_pong.take();
          start_output(previous);
          finish_output();
          start_scores();
          ping_pong.pass();
          wgmma::wait<0>(scores);
        } else {
          start_scores();
          start_output(previous);
          wgmma::wait<1>(scores);
        }
        const Rescale rescale = softmax_scores(step);
        previous = step;
        // The branches in take() keep ptxas from hoisting the wait below above the exponentials.
        step = steps.take();
        if (!kPingPongs) finish_output();
        rescale.apply(output);
        round_probs();
      }
      start_output(previous);
      finish_output();
    }
    query_ring().mark_empty(tiles_done);
    write_rows<T, 1>(problem, work, partials, kStaging + warp * kStagingBytes, 16 * warp, softmax, output);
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
    wgmma::fence_async_proxy();
  }
  sync_block();
  pdl_wait_and_trigger();
  uint32_t iteration = 0;
  if (const int warp = consumer_warp_id(); warp < 0) {
    give_registers_down_to<Forward::kProducerRegisters>();
    Forward::for_each_tile(problem, tiles, [&](const RowWork& work, uint32_t tiles_done) {
      Forward::copy(problem, maps, work, tiles_done, iteration);
    });
    commit_copies();
    wait_for_copies<0>();
  } else {
    take_registers_up_to<Forward::kRegisters>();
    if (Forward::kPingPongs) PingPong<Forward::kWarps / 4>{warp / 4}.start();
    Forward::for_each_tile(problem, tiles, [&](const RowWork& work, uint32_t tiles_done) {
      Forward::attend(problem, maps, work, partials, warp, tiles_done, iteration);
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
          context, lesser<int64_t>(plan.blocks, context.device.sm_count), Forward::kThreads,
          Forward::kSharedBytes, problem, maps, partials, static_cast<uint32_t>(plan.blocks));
    };
    return plan.shape.channels == 64 ? run(std::integral_constant<int, 64>{})
                                     : run(std::integral_constant<int, 128>{});
  });
}

}  // namespace lanewise::attention
