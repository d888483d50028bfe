// The tiled linear kernel on wgmma, for bf16.
//
// A block lasts for many tiles. One warpgroup copies, running ahead into the next tile. Two more decode and
// multiply, each at its own pace, so one's decoding hides under the other's multiplies.
#include <array>

#include "arch/hopper/tensor_map.cuh"
#include "arch/hopper/wgmma.cuh"
#include "linear/cluster_sums.cuh"
#include "linear/stages.cuh"
#include "linear/tiled.cuh"

namespace lanewise::linear_gpu {

using namespace gpu;

template <Kernel kKernel, Layout kLayout>
struct HopperTiles : Stages<BF16, kKernel, kLayout> {
  using Base = Stages<BF16, kKernel, kLayout>;
  using Ring = StageRing<Base::kStages>;

  static constexpr int kBlockThreads = kWarpgroupThreads + Base::kThreads;
  static constexpr uint32_t kSlabs = Base::kStages * Base::kStageBytes;
  static constexpr uint32_t kRing = kSlabs + Base::kThreads / kLanes * kSlabBytes;
  static constexpr uint32_t kSharedBytes = kRing + Ring::kBytes;
  static_assert(kSharedBytes <= Base::kShape.shared_bytes);

  LANEWISE_DEVICE static uint32_t stage(uint32_t turn) { return turn % Base::kStages * Base::kStageBytes; }

  template <class Visit>
  LANEWISE_DEVICE static void for_each_tile(const Projection& projection, uint32_t tiles, Visit visit) {
    for (uint32_t index = blockIdx.x; index < tiles; index += gridDim.x) {
      const BlockTile block = find_block_tile<Base>(projection, index);
      if (block.group.count > 0) visit(block);
    }
  }

  LANEWISE_DEVICE static void copy(const Projection& projection, const TensorMap& input_map, uint32_t tiles,
                                   Ring ring) {
    uint32_t turn = 0;
    for_each_tile(projection, tiles, [&](const BlockTile& block) {
      typename Base::template Feed<kWarpgroupThreads> feed(projection, block);
      follow_previous_kernel();
      LANEWISE_NO_UNROLL
      for (int k = 0; k == 0 || k < block.depth; k += Base::kDepth, ++turn) {
        ring.wait_until_free(turn);
        if (input_map.is_usable && thread_id() == 0) {
          input_map.copy(typename Base::InputTile{{stage(turn)}}, 0, block.group.first, 0, ring, turn,
                         block.first_k + k);
        }
        feed.start_weights(stage(turn), k);
        if (!input_map.is_usable) feed.start_inputs(stage(turn), k);
        ring.mark_filled(turn);
      }
    });
    follow_previous_kernel();
    commit_copies();
    wait_for_copies<0>();
  }

  LANEWISE_DEVICE static void multiply(const Projection& projection, const TensorMap& input_map,
                                       uint32_t tiles, Ring ring, int warp) {
    using InputTile = typename Base::InputTile;
    uint32_t turn = 0;
    for_each_tile(projection, tiles, [&](const BlockTile& block) {
      follow_previous_kernel();
      typename Base::Reader weights(projection, block, warp);
      typename Base::Sums sums = {};
      wgmma::wait<0>(sums);
      LANEWISE_NO_UNROLL
      for (int k = 0; k == 0 || k < block.depth; k += Base::kDepth, ++turn) {
        ring.wait_until_filled(turn);
        // The tensor cores see at once what TMA wrote, and weights reach them through registers.
        if (!input_map.is_usable) wgmma::publish_shared();
        const InputTile inputs{{stage(turn)}};
        // bf16 sums never need rescaling.
        weights.read(
            inputs.base + InputTile::kBytes, k, [](float) {},
            [&](Lhs(&operands)[2][2], int depth) {
              wgmma::begin(operands);
              LANEWISE_UNROLL
              for (int i = 0; i < 4; ++i) {
                wgmma::multiply_add<BF16>(sums[i / 2], operands[i % 2][i / 2],
                                          wgmma::describe(inputs, depth + i % 2 * 16));
              }
              wgmma::commit();
              // This batch stays in flight while the next is decoded.
              wgmma::wait<1>();
              if (depth == 32 && k > 0) ring.mark_free(turn - 1);
            });
      }
      wgmma::wait<0>(sums);
      ring.mark_free(turn - 1);
      if constexpr (kLayout == Layout::kMxfp4Rows) {
        if (projection.adds_own_splits) return write_cluster_sums<Base>(projection, block, warp, sums);
      }
      if (projection.out_dtype == DType::kF32)
        return write_sums<typename Base::Reader, 2>(projection, block, warp, kSlabs, sums);
      write_sums<typename Base::Reader, 4>(projection, block, warp, kSlabs, sums);
    });
  }
};

template <Kernel kKernel, Layout kLayout>
__global__ void __launch_bounds__((HopperTiles<kKernel, kLayout>::kBlockThreads), 1)
    linear_tile_hopper(Projection projection, const __grid_constant__ TensorMap input_map, uint32_t tiles) {
#if LANEWISE_HAS_WGMMA
  using Tiles = HopperTiles<kKernel, kLayout>;
  const typename Tiles::Ring ring{Tiles::kRing};
  if (thread_id() == 0) {
    if (input_map.is_usable) input_map.prefetch();
    ring.initialize(kWarpgroupThreads, Tiles::kThreads / kLanes);
    wgmma::publish_shared();
  }
  sync_block();
  // Finding a tile takes a while, and only routed rows make it depend on an earlier kernel.
  if (projection.groups.ids.data) follow_previous_kernel();
  if (const int warp = warp_after_copiers(); warp < 0) {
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
                             {projection.depth, 1, projection.groups.rows, 1}, {0, projection.x_stride, 0},
                             tile_inputs);
}

template <Kernel kKernel, Layout kLayout>
Status launch_hopper_tiles(const Projection& given, const Context& context) {
  using Tiles = HopperTiles<kKernel, kLayout>;
  constexpr auto kFunction = linear_tile_hopper<kKernel, kLayout>;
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
    while (splits > 1 && resident[splits] < ceil_div(projection.width, Tiles::kOutputs)) --splits;
    projection.adds_own_splits = splits > 1;
  }
  const int64_t tiles = count_tiles(projection, Tiles::kOutputs);
  if (tiles > INT32_MAX) return {"the call has more tiles than the tiled kernel can count"};
  // In a cluster, each block takes just one tile.
  const int cluster = projection.adds_own_splits ? projection.splits : 1;
  const int64_t blocks = cluster > 1 ? tiles : lesser<int64_t>(tiles, context.device.processors);
  return launch_clusters<kFunction>(context, blocks, cluster, Tiles::kBlockThreads, Tiles::kSharedBytes,
                                    projection, map_inputs(projection, Tiles::kInputs),
                                    static_cast<uint32_t>(tiles));
}

Launch hopper_tiled_launch(Layout layout, Kernel kernel) {
  if (kernel == Kernel::kHopperNarrowTile)
    return launch_hopper_tiles<Kernel::kHopperNarrowTile, Layout::kMxfp4Rows>;
  return with_layout(layout, [](auto constant) -> Launch {
    return launch_hopper_tiles<Kernel::kHopperWideTile, decltype(constant)::value>;
  });
}

}  // namespace lanewise::linear_gpu
