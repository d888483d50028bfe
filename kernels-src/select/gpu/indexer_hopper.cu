// The indexer's product on wgmma. One tile of keys is weighed while the tensor cores multiply the next.
#include "arch/hopper/wgmma.cuh"
#include "select/gpu/indexer.cuh"

namespace lanewise::select {

using namespace gpu;
using HopperShape = IndexerShape<128>;

template <class T>
struct HopperProduct {
  static constexpr int kKeyTiles = HopperShape::kKeyTiles;

  LANEWISE_DEVICE static void publish() { wgmma::fence_async_proxy(); }

  LANEWISE_DEVICE static void add(HopperShape::Keys& keys, HopperShape::Tile tile, int,
                                  const StepWeights& weights, KeySums (&sums)[kKeyTiles]) {
    Accumulator dots[2][kHeadTiles];
    const auto start = [&](int k) {
      wgmma::begin(keys[k]);
      wgmma::multiply_add<T, false>(dots[k % 2], keys[k][0], wgmma::describe(tile, 0));
      LANEWISE_UNROLL
      for (int c = 1; c < HopperShape::kChannelTiles; ++c)
        wgmma::multiply_add<T>(dots[k % 2], keys[k][c], wgmma::describe(tile, 16 * c));
      wgmma::commit();
    };
    start(0);
    OwnWeights own[kHeadTiles];
    LANEWISE_UNROLL
    for (int h = 0; h < kHeadTiles; ++h) own[h] = weights.own(16 * h);
    LANEWISE_UNROLL
    for (int k = 0; k < kKeyTiles; ++k) {
      if (k + 1 < kKeyTiles) {
        start(k + 1);
        wgmma::wait<1>(dots[k % 2]);
      } else {
        wgmma::wait<0>(dots[k % 2]);
      }
      LANEWISE_UNROLL
      for (int h = 0; h < kHeadTiles; ++h) sums[k].add(dots[k % 2][h], own[h]);
    }
  }
};

template <class T>
__global__ void __launch_bounds__(kIndexerThreads, 2) indexer_tile_hopper(IndexerParams params, int splits) {
#if LANEWISE_HAS_WGMMA
  score_keys<HopperShape, HopperProduct<T>>(params, splits);
#endif
}

Status launch_hopper_indexer(const IndexerParams& params, const Context& context) {
  return with_element_type(params.dtype, [&](auto type) {
    return launch_indexer<indexer_tile_hopper<decltype(type)>, HopperShape>(params, context);
  });
}

}  // namespace lanewise::select
