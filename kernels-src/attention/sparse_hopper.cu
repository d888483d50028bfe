// Sparse attention's products on wgmma. Two warpgroups share 64 heads, and each has half of the channels.
#include "arch/hopper/wgmma.cuh"
#include "attention/sparse.cuh"

namespace lanewise::attention {

using namespace gpu;
using HopperShape = SparseShape<2, 64>;

template <class T>
struct HopperProducts {
  using Shape = HopperShape;

  static constexpr bool kIsAsynchronous = true;
  // They stay in shared memory: the sums take half of the registers.
  static constexpr uint32_t kQueries = Shape::kEnd;
  static_assert(kQueries % 1024 == 0);

  LANEWISE_DEVICE static void take_queries() {}
  LANEWISE_DEVICE static void publish() { wgmma::publish_shared(); }

  LANEWISE_DEVICE static void start_scores(Shape::Tile tile, Shape::Scores& scores) {
    const auto queries = Shape::own_part(Shape::QueryTile{{kQueries}}), keys = Shape::own_part(tile);
    wgmma::begin();
    wgmma::multiply_add<T, false>(scores, wgmma::describe(queries, 0), wgmma::describe(keys, 0));
    LANEWISE_UNROLL
    for (int at = 16; at < Shape::kPartChannels; at += 16)
      wgmma::multiply_add<T>(scores, wgmma::describe(queries, at), wgmma::describe(keys, at));
    wgmma::commit();
  }

  LANEWISE_DEVICE static void finish_scores(Shape::Scores& scores) { wgmma::wait<0>(scores); }

  LANEWISE_DEVICE static void add_values(Shape::Tile tile, Lhs (&weights)[Shape::kKeyTiles],
                                         Shape::Output& output) {
    wgmma::begin(weights, output);
    LANEWISE_UNROLL
    for (int j = 0; j < Shape::kKeyTiles; ++j) {
      LANEWISE_UNROLL
      for (int slice = 0; slice < Shape::kSlices; ++slice)
        wgmma::multiply_add<T>(output[slice], weights[j],
                               wgmma::describe(Shape::own_slice(tile, slice), 16 * j));
    }
    wgmma::commit();
    wgmma::wait<0>(output);
  }
};

template <class T>
__global__ void __launch_bounds__(kSparseThreads, 1)
    sparse_attention_hopper(const __grid_constant__ Problem problem,
                            const __grid_constant__ SparseAttentionParams params, Partials partials) {
#if LANEWISE_HAS_WGMMA
  attend_to_list<T, HopperShape, HopperProducts<T>>(problem, params, partials);
#endif
}

Status launch_hopper_sparse(const SparseAttentionParams& params, const Context& context) {
  return with_element_type(params.dtype, [&](auto type) {
    return launch_sparse<sparse_attention_hopper<decltype(type)>, HopperShape>(
        params, context, HopperShape::kEnd + HopperShape::QueryTile::kBytes, 1);
  });
}

}  // namespace lanewise::attention
