// Sparse attention on wgmma. One warpgroup gathers, and two more share 64 heads, with half of the channels
// each. A block stays resident, so its next query's rows arrive while it writes out the last.
#include "arch/hopper/handoff.cuh"
#include "arch/hopper/wgmma.cuh"
#include "attention/sparse.cuh"

namespace lanewise::attention {

using namespace gpu;

template <class T>
struct HopperSparse {
  using Shape = SparseShape<2, 64>;
  static constexpr int kKeys = Shape::kKeys, kThreads = kWarpgroupThreads + kSparseThreads;

  // The queries stay in shared memory, because the sums take half of the registers. A warp trades its scores
  // through its own slab.
  static constexpr uint32_t kQueries = Shape::kStages * Shape::Tile::kBytes;
  static constexpr uint32_t kSlabs = kQueries + Shape::QueryTile::kBytes;
  static constexpr uint32_t kPresent = kSlabs + kSparseWarps * kSlabBytes;
  static constexpr uint32_t kRings = kPresent + Shape::kStages * sizeof(uint64_t);
  static constexpr uint32_t kSharedBytes = kRings + StageRing<Shape::kStages>::kBytes + StageRing<1>::kBytes;

  LANEWISE_DEVICE static StageRing<1> query_ring() { return {kRings}; }
  LANEWISE_DEVICE static StageRing<Shape::kStages> key_ring() { return {kRings + StageRing<1>::kBytes}; }
  LANEWISE_DEVICE static uint64_t& present(uint32_t turn) {
    return shared_at<uint64_t>(kPresent)[turn % Shape::kStages];
  }

  // `round` counts the block's tiles, and `turn` its steps over all of them.
  template <class Visit>
  LANEWISE_DEVICE static void for_each_tile(const Problem& problem, uint32_t tiles, Visit visit) {
    LANEWISE_NO_UNROLL
    for (uint32_t index = blockIdx.x, round = 0, turn = 0; index < tiles; index += gridDim.x)
      visit(RowWork(problem.params, problem.grid, Shape::kRows, kKeys, index), round++, turn);
  }

  LANEWISE_DEVICE static void gather(const SparseAttentionParams& params, const RowWork& work, int first,
                                     uint32_t turn) {
    const StepRows rows(StepEntries<kKeys>(params, work, first));
    const uint64_t bits = rows.present();
    key_ring().wait_until_free(turn);
    if (thread_id() == 0) {
      present(turn) = bits;
      __threadfence_block();
    }
    if (bits != 0) {
      TileCopy<Shape::Tile, kWarpgroupThreads> copy;
      start_rows(copy, Shape::tile(turn), params, work, rows);
    }
    key_ring().mark_filled(turn);
  }

  LANEWISE_DEVICE static void copy(const SparseAttentionParams& params, const RowWork& work, uint32_t round,
                                   uint32_t& turn) {
    if (thread_id() < work.lines) prefetch(query_line(params, work, thread_id()).start, 2 * params.head_size);
    // A stage comes free before the queries do.
    if (work.others.size() > 0) gather(params, work, 0, turn++);
    query_ring().wait_until_free(round);
    TileCopy<Shape::QueryTile, kWarpgroupThreads> queries;
    start_lines(queries, Shape::QueryTile{{kQueries}}, params.head_size,
                [&](int line) { return query_line(params, work, line); });
    query_ring().mark_filled(round);
    LANEWISE_NO_UNROLL
    for (int first = kKeys; first < work.others.size(); first += kKeys) gather(params, work, first, turn++);
  }

  LANEWISE_DEVICE static void attend(const Problem& problem, const RowWork& work, Partials partials,
                                     Shape own, uint32_t round, uint32_t& turn) {
    const auto sync_partners = [&] { sync_warp_pair(own.warp % Shape::kRowWarps); };
    const auto queries = own.part_of(Shape::QueryTile{{kQueries}});
    RunningSoftmax softmax;
    Shape::Output output = {};
    query_ring().wait_until_filled(round);
    LANEWISE_NO_UNROLL
    for (int first = 0; first < work.others.size(); first += kKeys, key_ring().mark_free(turn++)) {
      key_ring().wait_until_filled(turn);
      const uint64_t bits = shuffle(present(turn), 0);
      if (bits == 0) continue;
      const Shape::Tile tile = Shape::tile(turn);
      Shape::Scores scores;
      wgmma::publish_shared();
      wgmma::begin();
      wgmma::multiply_add<T, false>(scores, wgmma::describe(queries, 0),
                                    wgmma::describe(own.part_of(tile), 0));
      LANEWISE_UNROLL
      for (int at = 16; at < Shape::kPartChannels; at += 16)
        wgmma::multiply_add<T>(scores, wgmma::describe(queries, at), wgmma::describe(own.part_of(tile), at));
      wgmma::commit();
      sync_partners();  // The partner has read the last trade.
      wgmma::wait<0>(scores);

      own.template trade<kSlabBytes>(scores, kSlabs, sync_partners);
      Shape::Weights weights;
      Shape::weigh<T>(scores, bits, problem.scale, softmax, output, weights);
      wgmma::begin(weights, output);
      LANEWISE_UNROLL
      for (int j = 0; j < Shape::kKeyTiles; ++j) {
        LANEWISE_UNROLL
        for (int slice = 0; slice < Shape::kSlices; ++slice)
          wgmma::multiply_add<T>(output[slice], weights[j],
                                 wgmma::describe(own.slice_of(tile, slice), 16 * j));
      }
      wgmma::commit();
      wgmma::wait<0>(output);
    }
    query_ring().mark_free(round);
    sync_partners();
    own.template write<T>(problem, work, partials, kSlabs, softmax, output);
  }
};

template <class T>
__global__ void __launch_bounds__(HopperSparse<T>::kThreads, 1)
    sparse_attention_hopper(const __grid_constant__ Problem problem,
                            const __grid_constant__ SparseAttentionParams params, Partials partials,
                            uint32_t tiles) {
#if LANEWISE_HAS_WGMMA
  using Sparse = HopperSparse<T>;
  if (thread_id() == 0) {
    Sparse::key_ring().initialize(kWarpgroupThreads, kSparseWarps);
    Sparse::query_ring().initialize(kWarpgroupThreads, kSparseWarps);
  }
  sync_block();
  follow_previous_kernel();
  if (const int warp = warp_after_copiers(); warp < 0) {
    give_registers_down_to<56>();
    Sparse::for_each_tile(problem, tiles, [&](const RowWork& work, uint32_t round, uint32_t& turn) {
      Sparse::copy(params, work, round, turn);
    });
    commit_copies();
    wait_for_copies<0>();
  } else {
    take_registers_up_to<224>();
    Sparse::for_each_tile(problem, tiles, [&](const RowWork& work, uint32_t round, uint32_t& turn) {
      Sparse::attend(problem, work, partials, {warp}, round, turn);
    });
  }
#endif
}

Status launch_hopper_sparse(const SparseAttentionParams& params, const Context& context) {
  return with_element_type(params.dtype, [&](auto type) {
    using Sparse = HopperSparse<decltype(type)>;
    const int slots = context.device.processors;
    return run_sparse<typename Sparse::Shape>(
        params, context, slots, [&](const Problem& problem, Partials partials, int64_t tiles) {
          return launch<sparse_attention_hopper<decltype(type)>>(
              context, lesser<int64_t>(tiles, slots), Sparse::kThreads, Sparse::kSharedBytes, problem, params,
              partials, static_cast<uint32_t>(tiles));
        });
  });
}

}  // namespace lanewise::attention
