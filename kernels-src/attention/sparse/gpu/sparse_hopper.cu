// Sparse attention on wgmma. A producer warpgroup gathers, and two consumers share 64 heads, with half of the
// channels each. Blocks are persistent, so the next query's rows arrive during the last one's epilogue.
#include "arch/hopper/pipeline.cuh"
#include "arch/hopper/wgmma.cuh"
#include "attention/sparse/gpu/sparse.cuh"

namespace lanewise::attention {

using namespace gpu;

template <class T>
struct HopperSparse {
  using Shape = SparseShape<2, 64>;
  static constexpr int kKeys = Shape::kKeys, kThreads = kWarpgroupThreads + kSparseThreads;

  // The queries stay in shared memory, because the accumulators take half of the registers. A warp trades its
  // scores through its own staging buffer.
  static constexpr uint32_t kQueries = Shape::kStages * Shape::Tile::kBytes;
  static constexpr uint32_t kStaging = kQueries + Shape::QueryTile::kBytes;
  static constexpr uint32_t kPresent = kStaging + kSparseWarps * kStagingBytes;
  static constexpr uint32_t kRings = kPresent + Shape::kStages * sizeof(uint64_t);
  static constexpr uint32_t kSharedBytes = kRings + StageRing<Shape::kStages>::kBytes + StageRing<1>::kBytes;

  LANEWISE_DEVICE static StageRing<1> query_ring() { return {kRings}; }
  LANEWISE_DEVICE static StageRing<Shape::kStages> key_ring() { return {kRings + StageRing<1>::kBytes}; }
  LANEWISE_DEVICE static uint64_t& present(uint32_t iteration) {
    return shared_at<uint64_t>(kPresent)[iteration % Shape::kStages];
  }

  // `tiles_done` counts the block's tiles, and `iteration` its steps over all of them.
  template <class Visit>
  LANEWISE_DEVICE static void for_each_tile(const Problem& problem, uint32_t tiles, Visit visit) {
    LANEWISE_NO_UNROLL
    for (uint32_t index = blockIdx.x, tiles_done = 0, iteration = 0; index < tiles; index += gridDim.x)
      visit(RowWork(problem.params, problem.grid, Shape::kRows, kKeys, index), tiles_done++, iteration);
  }

  LANEWISE_DEVICE static void gather(const SparseAttentionParams& params, const RowWork& work, int first,
                                     uint32_t iteration) {
    const StepRows rows(StepEntries<kKeys>(params, work, first));
    const uint64_t bits = rows.present();
    key_ring().wait_until_empty(iteration);
    if (thread_id() == 0) {
      present(iteration) = bits;
      __threadfence_block();
    }
    if (bits != 0) {
      TileCopy<Shape::Tile, kWarpgroupThreads> copy;
      start_rows(copy, Shape::tile(iteration), params, work, rows);
    }
    key_ring().mark_full(iteration);
  }

  LANEWISE_DEVICE static void copy(const SparseAttentionParams& params, const RowWork& work,
                                   uint32_t tiles_done, uint32_t& iteration) {
    if (thread_id() < work.owned)
      prefetch(head_pointer(params, work, thread_id()).start, 2 * params.head_size);
    // Keys first: a key stage is released earlier than the queries are.
    if (work.others.size() > 0) gather(params, work, 0, iteration++);
    query_ring().wait_until_empty(tiles_done);
    TileCopy<Shape::QueryTile, kWarpgroupThreads> queries;
    start_row_copies(queries, Shape::QueryTile{{kQueries}}, params.head_size,
                     [&](int tile_row) { return head_pointer(params, work, tile_row); });
    query_ring().mark_full(tiles_done);
    LANEWISE_NO_UNROLL
    for (int first = kKeys; first < work.others.size(); first += kKeys)
      gather(params, work, first, iteration++);
  }

  LANEWISE_DEVICE static void attend(const Problem& problem, const RowWork& work, Partials partials,
                                     Shape own, uint32_t tiles_done, uint32_t& iteration) {
    const auto sync_partners = [&] { sync_warp_pair(own.warp % Shape::kRowWarps); };
    const auto queries = own.part_of(Shape::QueryTile{{kQueries}});
    OnlineSoftmax softmax;
    Shape::Output output = {};
    query_ring().wait_until_full(tiles_done);
    LANEWISE_NO_UNROLL
    for (int first = 0; first < work.others.size(); first += kKeys, key_ring().mark_empty(iteration++)) {
      key_ring().wait_until_full(iteration);
      const uint64_t bits = shuffle(present(iteration), 0);
      if (bits == 0) continue;
      const Shape::Tile tile = Shape::tile(iteration);
      Shape::Scores scores;
      wgmma::fence_async_proxy();
      wgmma::begin();
      wgmma::multiply_add<T, false>(scores, wgmma::describe(queries, 0),
                                    wgmma::describe(own.part_of(tile), 0));
      LANEWISE_UNROLL
      for (int at = 16; at < Shape::kPartChannels; at += 16)
        wgmma::multiply_add<T>(scores, wgmma::describe(queries, at), wgmma::describe(own.part_of(tile), at));
      wgmma::commit();
      sync_partners();  // The partner has read the last trade.
      wgmma::wait<0>(scores);

      own.template trade<kStagingBytes>(scores, kStaging, sync_partners);
      Shape::Probs probs;
      Shape::exponentiate<T>(scores, bits, problem.scale, softmax, output, probs);
      wgmma::begin(probs, output);
      LANEWISE_UNROLL
      for (int j = 0; j < Shape::kKeyTiles; ++j) {
        LANEWISE_UNROLL
        for (int slice = 0; slice < Shape::kSlices; ++slice)
          wgmma::multiply_add<T>(output[slice], probs[j],
                                 wgmma::describe(own.slice_of(tile.columns(), slice), 16 * j));
      }
      wgmma::commit();
      wgmma::wait<0>(output);
    }
    query_ring().mark_empty(tiles_done);
    sync_partners();
    own.template write<T>(problem, work, partials, kStaging, softmax, output);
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
  pdl_wait_and_trigger();
  if (const int warp = consumer_warp_id(); warp < 0) {
    give_registers_down_to<56>();
    Sparse::for_each_tile(problem, tiles, [&](const RowWork& work, uint32_t tiles_done, uint32_t& iteration) {
      Sparse::copy(params, work, tiles_done, iteration);
    });
    commit_copies();
    wait_for_copies<0>();
  } else {
    take_registers_up_to<224>();
    Sparse::for_each_tile(problem, tiles, [&](const RowWork& work, uint32_t tiles_done, uint32_t& iteration) {
      Sparse::attend(problem, work, partials, typename Sparse::Shape(warp), tiles_done, iteration);
    });
  }
#endif
}

Status launch_hopper_sparse(const SparseAttentionParams& params, const Context& context) {
  return with_element_type(params.dtype, [&](auto type) {
    using Sparse = HopperSparse<decltype(type)>;
    const int slots = context.device.sm_count;
    return run_sparse<typename Sparse::Shape>(
        params, context, slots, [&](const Problem& problem, Partials partials, int64_t tiles) {
          return launch<sparse_attention_hopper<decltype(type)>>(
              context, lesser<int64_t>(tiles, slots), Sparse::kThreads, Sparse::kSharedBytes, problem, params,
              partials, static_cast<uint32_t>(tiles));
        });
  });
}

}  // namespace lanewise::attention
