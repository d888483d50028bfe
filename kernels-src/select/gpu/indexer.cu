// The indexer's portable product, and the choice of kernel.
#include "select/gpu/indexer.cuh"

namespace lanewise {
namespace select {

using namespace gpu;

template <class T, class Shape>
struct PortableProduct {
  LANEWISE_DEVICE static void publish() {}

  LANEWISE_DEVICE static void add(const typename Shape::Keys& keys, typename Shape::Tile tile, int heads,
                                  const StepWeights& weights, KeySums (&sums)[Shape::kKeyTiles]) {
    LANEWISE_UNROLL
    for (int head = 0; head < kStepRows; head += 16) {
      if (head >= heads) break;
      Accumulator dots[Shape::kKeyTiles] = {};
      LANEWISE_UNROLL
      for (int c = 0; c < Shape::kChannelTiles; ++c) {
        const FragmentB query = tile.template load<FragmentB>(head, 16 * c);
        LANEWISE_UNROLL
        for (int k = 0; k < Shape::kKeyTiles; ++k) multiply_add<T>(dots[k], keys[k][c], query);
        limit_lookahead();
      }
      const OwnWeights own = weights.own(head);
      LANEWISE_UNROLL
      for (int k = 0; k < Shape::kKeyTiles; ++k) sums[k].add(dots[k], own);
    }
  }
};

template <class T, int kChannels>
__global__ void LANEWISE_BLOCKS_OF(kIndexerThreads, 2) indexer_tile(IndexerParams params, int splits) {
  using Shape = IndexerShape<kChannels>;
  score_keys<Shape, PortableProduct<T, Shape>>(params, splits);
}

}  // namespace select

Status indexer_scores(const IndexerParams& params, const gpu::Context& context) {
  using namespace select;
  if constexpr (kVendor == Vendor::kNvidia) {
    // wgmma always multiplies a whole step of 64 heads, so it loses when there are few.
    if (context.device.has_wgmma && params.head_size <= 128 && params.heads > kStepRows / 2)
      return launch_hopper_indexer(params, context);
  }
  return with_element_type(params.dtype, [&](auto type) {
    using T = decltype(type);
    return params.head_size <= 128 ? launch_indexer<indexer_tile<T, 128>, IndexerShape<128>>(params, context)
                                   : launch_indexer<indexer_tile<T, 256>, IndexerShape<256>>(params, context);
  });
}

}  // namespace lanewise
