// Sparse attention's portable products, and the choice of kernel.
#include "attention/sparse.cuh"

namespace lanewise {
namespace attention {

using namespace gpu;

// RDNA3 keeps two copies of the keys, so half as many fit.
using PortableShape = SparseShape<4, kVendor == Vendor::kNvidia ? 32 : 16>;

template <class T>
class PortableProducts {
  using Shape = PortableShape;
  static_assert(Shape::kSlices == 1 && Shape::QueryTile::kBytes <= Shape::Tile::kBytes);

 public:
  static constexpr bool kIsAsynchronous = false;
  // They borrow the last stage on the way to registers.
  static constexpr uint32_t kQueries = (Shape::kStages - 1) * Shape::Tile::kBytes;

  LANEWISE_DEVICE void take_queries() {
    wait_for_copies<1>();
    sync_block();
    const auto own = Shape::own_part(Shape::QueryTile{{kQueries}});
    LANEWISE_UNROLL
    for (int c = 0; c < kSliceTiles; ++c) queries_[c] = own.template load<Lhs>(Shape::first_row(), 16 * c);
  }

  LANEWISE_DEVICE static void publish() {}

  LANEWISE_DEVICE void start_scores(Shape::Tile tile, Shape::Scores& scores) const {
    LANEWISE_UNROLL
    for (Accumulator& sums : scores) sums = {};
    LANEWISE_UNROLL
    for (int c = 0; c < kSliceTiles; ++c) {
      LANEWISE_UNROLL
      for (int j = 0; j < Shape::kKeyTiles; ++j)
        multiply_add<T>(scores[j], queries_[c], Shape::own_part(tile).template load<Rhs>(16 * j, 16 * c));
      limit_lookahead();
    }
  }

  LANEWISE_DEVICE static void add_values(Shape::Tile tile, const Lhs (&weights)[Shape::kKeyTiles],
                                         Shape::Output& output) {
    LANEWISE_UNROLL
    for (int j = 0; j < Shape::kKeyTiles; ++j) {
      LANEWISE_UNROLL
      for (int c = 0; c < kSliceTiles; ++c) {
        multiply_add<T>(output[0][c], weights[j],
                        Shape::own_slice(tile, 0).template load<Rhs>(16 * c, 16 * j));
        limit_lookahead();
      }
    }
  }

 private:
  Lhs queries_[kSliceTiles];
};

template <class T>
__global__ void LANEWISE_BLOCKS_OF(kSparseThreads, 1)
    sparse_attention_tile(Problem problem, SparseAttentionParams params, Partials partials) {
  attend_to_list<T, PortableShape, PortableProducts<T>>(problem, params, partials);
}

}  // namespace attention

Status sparse_attention(const SparseAttentionParams& params, const gpu::Context& context) {
  using namespace attention;
  if constexpr (kVendor == Vendor::kNvidia) {
    // The portable kernel's blocks are a quarter of the size, so a few queries spread over more of the
    // device.
    const bool has_enough = 16 * int64_t{params.batch} * params.queries > context.device.processors;
    if (context.device.has_wgmma && params.heads > PortableShape::kRows && has_enough)
      return launch_hopper_sparse(params, context);
  }
  return with_element_type(params.dtype, [&](auto type) {
    return launch_sparse<sparse_attention_tile<decltype(type)>, PortableShape>(
        params, context, PortableShape::kEnd, kVendor == Vendor::kNvidia ? 1 : 3);
  });
}

}  // namespace lanewise
