// The GEMM kernel on wgmma, for bf16.
//
// Blocks are persistent. A producer warpgroup copies, and runs ahead into the next tile. Two consumer
// warpgroups decode and multiply independently, so one's decoding overlaps the other's multiplies.
#include <array>

#include "arch/hopper/tensor_map.cuh"
#include "arch/hopper/wgmma.cuh"
#include "linear/gpu/formats.cuh"
#include "linear/gpu/gemm.cuh"
#include "linear/gpu/gemm_stages.cuh"
#include "linear/gpu/split_k_cluster.cuh"

namespace lanewise::linear_gpu {

using namespace gpu;

template <Kernel kKernel, class Format, Orientation kOrientation>
struct HopperTiles : Stages<BF16, kKernel, Format, kOrientation> {
  using Base = Stages<BF16, kKernel, Format, kOrientation>;
  using Ring = StageRing<Base::kStages>;

  static constexpr int kBlockThreads = kWarpgroupThreads + Base::kThreads;
  static constexpr uint32_t kStaging = Base::kStages * Base::kStageBytes;
  static constexpr uint32_t kRing = kStaging + Base::kThreads / kLanes * kStagingBytes;
  static constexpr uint32_t kSharedBytes = kRing + Ring::kBytes;
  static_assert(kSharedBytes <= Base::kShape.shared_bytes);

  LANEWISE_DEVICE static uint32_t stage(uint32_t iteration) {
    return iteration % Base::kStages * Base::kStageBytes;
  }

  template <class Visit>
  LANEWISE_DEVICE static void for_each_tile(const Projection& projection, uint32_t tiles, Visit visit) {
    for (uint32_t index = blockIdx.x; index < tiles; index += gridDim.x) {
      const BlockTile block = find_block_tile<Base>(projection, index);
      if (block.group.count > 0) visit(block);
    }
  }

  LANEWISE_DEVICE static void copy(const Projection& projection, const TensorMap& input_map, uint32_t tiles,
                                   Ring ring) {
    uint32_t iteration = 0;
    for_each_tile(projection, tiles, [&](const BlockTile& block) {
      typename Base::template Loader<kWarpgroupThreads> loader(projection, block);
      pdl_wait_and_trigger();
      LANEWISE_NO_UNROLL
      for (int k = 0; k == 0 || k < block.size_k; k += Base::kTileK, ++iteration) {
        ring.wait_until_empty(iteration);
        if (input_map.is_usable && thread_id() == 0) {
          input_map.copy(typename Base::InputTile{{stage(iteration)}}, 0, block.group.first, 0, ring,
                         iteration, block.first_k + k);
        }
        loader.start_weights(stage(iteration), k);
        if (!input_map.is_usable) loader.start_inputs(stage(iteration), k);
        ring.mark_full(iteration);
      }
    });
    pdl_wait_and_trigger();
    commit_copies();
    wait_for_copies<0>();
  }

  LANEWISE_DEVICE static void multiply(const Projection& projection, const TensorMap& input_map,
                                       uint32_t tiles, Ring ring, int warp) {
    using InputTile = typename Base::InputTile;
    uint32_t iteration = 0;
    for_each_tile(projection, tiles, [&](const BlockTile& block) {
      pdl_wait_and_trigger();
      typename Base::Reader weights(projection, block, warp);
      typename Base::Sums sums = {};
      wgmma::wait<0>(sums);
      LANEWISE_NO_UNROLL
      for (int k = 0; k == 0 || k < block.size_k; k += Base::kTileK, ++iteration) {
        ring.wait_until_full(iteration);
        // TMA's writes need no proxy fence, and nor do weights, which reach wgmma through registers.
        if (!input_map.is_usable) wgmma::fence_async_proxy();
        const InputTile inputs{{stage(iteration)}};
        // bf16 sums never need rescaling.
        weights.read(
            inputs.base + InputTile::kBytes, k, [](float) {},
            [&](FragmentA(&fragments)[2][2], int k_offset) {
              wgmma::begin(fragments);
              LANEWISE_UNROLL
              for (int i = 0; i < 4; ++i) {
                wgmma::multiply_add<BF16>(sums[i / 2], fragments[i % 2][i / 2],
                                          wgmma::describe(inputs, k_offset + i % 2 * 16));
              }
              wgmma::commit();
              // This batch stays in flight while the next is decoded.
              wgmma::wait<1>();
              if (k_offset == 32 && k > 0) ring.mark_empty(iteration - 1);
            });
      }
      wgmma::wait<0>(sums);
      ring.mark_empty(iteration - 1);
      if constexpr (can_add_splits(kWeightFormat<Format>, kOrientation)) {
        if (projection.adds_own_splits) return write_cluster_sums<Base>(projection, block, warp, sums);
      }
      if (projection.out_dtype == DType::kF32)
        return write_sums<typename Base::Reader, 2>(projection, block, warp, kStaging, sums);
      write_sums<typename Base::Reader, 4>(projection, block, warp, kStaging, sums);
    });
  }
};

template <Kernel kKernel, class Format, Orientation kOrientation>
__global__ void __launch_bounds__((HopperTiles<kKernel, Format, kOrientation>::kBlockThreads), 1)
    linear_gemm_hopper(Projection projection, const __grid_constant__ TensorMap input_map, uint32_t tiles) {
#if LANEWISE_HAS_WGMMA
  using Tiles = HopperTiles<kKernel, Format, kOrientation>;
  const typename Tiles::Ring ring{Tiles::kRing};
  if (thread_id() == 0) {
    if (input_map.is_usable) input_map.prefetch();
    ring.initialize(kWarpgroupThreads, Tiles::kThreads / kLanes);
    wgmma::fence_async_proxy();
  }
  sync_block();
  // Finding a tile is slow. Without expert ids it reads nothing, so it can run before the PDL wait.
  if (projection.groups.ids.data) pdl_wait_and_trigger();
  if (const int warp = consumer_warp_id(); warp < 0) {
    give_registers_down_to<88>();
    Tiles::copy(projection, input_map, tiles, ring);
  } else {
    take_registers_up_to<208>();
    Tiles::multiply(projection, input_map, tiles, ring, warp);
  }
#endif
}

// TMA cannot gather, so it serves only groups of consecutive rows.
TensorMap map_inputs(const Projection& projection, int tile_inputs) {
  if (projection.groups.ids.data || projection.rows_per_input != 1) return {};
  return TensorMap::describe(const_cast<uint16_t*>(projection.x),
                             {projection.size_k, 1, projection.groups.rows, 1}, {0, projection.x_stride, 0},
                             tile_inputs);
}

template <Kernel kKernel, class Format, Orientation kOrientation>
Status launch_hopper_tiles(const Projection& given, const Context& context) {
  using Tiles = HopperTiles<kKernel, Format, kOrientation>;
  constexpr auto kFunction = linear_gemm_hopper<kKernel, Format, kOrientation>;
  Projection projection = given;
  if (projection.adds_own_splits) {
    static const auto resident = [&] {
      std::array<int, kMaxClusterBlocks + 1> counts{};
      for (int size = 2; size <= kMaxClusterBlocks; ++size) {
        counts[size] = count_resident_clusters<kFunction>(context.device, size, Tiles::kBlockThreads,
                                                          Tiles::kSharedBytes);
      }
      return counts;
    }();
    int& splits = projection.splits = lesser(projection.splits, kMaxClusterBlocks);
    while (splits > 1 && resident[splits] < ceil_div(projection.size_n, Tiles::kOutputs)) --splits;
    projection.adds_own_splits = splits > 1;
  }
  const int64_t tiles = count_tiles(projection, Tiles::kOutputs);
  if (tiles > INT32_MAX) return {"the call has more tiles than the tiled kernel can count"};
  // In a cluster, each block takes just one tile.
  const int cluster = projection.adds_own_splits ? projection.splits : 1;
  const int64_t blocks = cluster > 1 ? tiles : lesser<int64_t>(tiles, context.device.sm_count);
  return launch_clusters<kFunction>(context, blocks, cluster, Tiles::kBlockThreads, Tiles::kSharedBytes,
                                    projection, map_inputs(projection, Tiles::kInputs),
                                    static_cast<uint32_t>(tiles));
}

Launch hopper_gemm_launch(const Projection& projection, Kernel kernel) {
  constexpr auto kWide = Kernel::kHopperWideTile;
  const bool is_k_major = projection.orientation == Orientation::kKMajor;
  // Planar weights never come here, and the narrow tile is chosen only for K-major MXFP4.
  if (kernel != kWide) return launch_hopper_tiles<Kernel::kHopperNarrowTile, Mxfp4, Orientation::kKMajor>;
  const auto wide = [&](auto format) -> Launch {
    return is_k_major ? launch_hopper_tiles<kWide, decltype(format), Orientation::kKMajor>
                      : launch_hopper_tiles<kWide, decltype(format), Orientation::kNMajor>;
  };
  return projection.weights.format == WeightFormat::kMxfp4 ? wide(Mxfp4{}) : wide(Dense{});
}

}  // namespace lanewise::linear_gpu
