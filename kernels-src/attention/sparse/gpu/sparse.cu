// Sparse attention on the GPU's portable path, and the choice of kernel.
#include "attention/sparse/gpu/sparse.cuh"

namespace lanewise {
namespace attention {

using namespace gpu;

// RDNA3 also stores the keys transposed, so half as many fit.
using PortableShape = SparseShape<4, kVendor == Vendor::kNvidia ? 32 : 16>;

inline constexpr uint32_t kTradeBytes = kLanes * sizeof(PortableShape::Scores);
inline constexpr uint32_t kTrade = PortableShape::kStages * PortableShape::Tile::kBytes;
inline constexpr uint32_t kList = kTrade + kSparseWarps * kTradeBytes;
inline constexpr uint32_t kSparseBytes = kList + 2 * kSparseThreads * sizeof(int);
static_assert(kSparseWarps * kStagingBytes <= kSparseBytes);

// Indices are loaded ahead into a ring in shared memory, half of it at a time, so no gather waits for them.
LANEWISE_DEVICE int& ring_row(uint32_t entry) { return shared_at<int>(kList)[entry % (2 * kSparseThreads)]; }

template <class T>
__global__ void LANEWISE_BLOCKS_OF(kSparseThreads, 1)
    sparse_attention_tile(Problem problem, SparseAttentionParams params, Partials partials) {
  using Shape = PortableShape;
  constexpr int kKeys = Shape::kKeys;
  static_assert(kKeys <= kLanes && Shape::QueryTile::kBytes <= Shape::Tile::kBytes);
  const Shape own{warp_id()};
  const RowWork work(problem.params, problem.grid, Shape::kRows, kKeys);
  const auto fill_half_ring = [&](int first) {
    ring_row(first + thread_id()) = listed_row(params, work, first + thread_id());
  };
  TileCopy<Shape::Tile, kSparseThreads> keys;
  const auto gather = [&](int first) {
    start_rows(keys, Shape::tile(first / kKeys), params, work,
               [&](int tile_row) { return ring_row(first + tile_row); });
    commit_copies();
  };
  pdl_wait_and_trigger();

  // The queries pass through the last stage on their way to registers.
  const Shape::QueryTile query_tile{{Shape::tile(Shape::kStages - 1).base}};
  TileCopy<Shape::QueryTile, kSparseThreads> query_copy;
  start_row_copies(query_copy, query_tile, params.head_size,
                   [&](int tile_row) { return head_pointer(params, work, tile_row); });
  commit_copies();
  fill_half_ring(0);
  query_copy.finish(query_tile);
  sync_block();
  gather(0);
  wait_for_copies<1>();
  sync_block();
  Shape::Queries queries;
  own.load(queries, query_tile);

  OnlineSoftmax softmax;
  Shape::Output output = {};
  LANEWISE_NO_UNROLL
  for (int first = 0; first < work.others.size(); first += kKeys) {
    const Shape::Tile tile = Shape::tile(first / kKeys);
    if (Shape::kStages == 1) sync_block();
    keys.finish(tile);
    wait_for_copies<0>();
    sync_block();
    const uint32_t present = ballot(lane_id() < kKeys && ring_row(first + lane_id()) >= 0);
    if (first + kKeys < work.others.size()) {
      gather(first + kKeys);
      if (first % kSparseThreads == 0) fill_half_ring(first + kSparseThreads);
    }
    if (present != 0)
      own.attend<T, kTradeBytes>(queries, tile, present, problem.scale, kTrade, softmax, output);
  }
  wait_for_copies<0>();
  sync_block();
  own.write<T>(problem, work, partials, 0, softmax, output);
}

}  // namespace attention

Status sparse_attention(const SparseAttentionParams& params, const gpu::Context& context) {
  using namespace attention;
  if constexpr (kVendor == Vendor::kNvidia) {
    if (context.device.has_wgmma && suits_sparse_decode(params, context.device))
      return launch_sparse_decode(params, context);
    // The portable kernel's steps are a quarter of the size, so it spreads a few queries over more SMs.
    const bool has_enough = 8 * int64_t{params.batch} * params.queries > context.device.sm_count;
    if (context.device.has_wgmma && params.heads > PortableShape::kRows && has_enough)
      return launch_hopper_sparse(params, context);
  }
  const int slots = (kVendor == Vendor::kNvidia ? 1 : 3) * context.device.sm_count;
  return run_sparse<PortableShape>(
      params, context, slots, [&](const Problem& problem, Partials partials, int64_t tiles) {
        return with_element_type(params.dtype, [&](auto type) {
          return launch<sparse_attention_tile<decltype(type)>>(context, tiles, kSparseThreads, kSparseBytes,
                                                               problem, params, partials);
        });
      });
}

}  // namespace lanewise
