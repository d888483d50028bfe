// Attention forward on the GPU: the portable kernel, and the choice between it and the others.
#include "attention/dense/gpu/forward.cuh"
#include "attention/dense/gpu/tile.cuh"

namespace lanewise::attention {

template <class Kv, int kChannels, Kernel kKernel>
__global__ void LANEWISE_BLOCKS_OF((Tiling<kChannels, kKernel>::kThreads),
                                   (Tiling<kChannels, kKernel>::kBlocks))
    attention_tile(Problem problem, Partials partials) {
  using Shape = Tiling<kChannels, kKernel>;
  constexpr bool kIsPlain = kKernel == Kernel::kPlainRows, kDecodes = kKernel == Kernel::kFewRows;
  AttentionParams& params = problem.params;
  // Already so. Saying it here removes code, and frees the plain kernel's registers.
  if constexpr (kIsE4M3<Kv>) {
    params.query_offsets = {};
    problem.grid.documents = nullptr;
    problem.map = {};
  }
  if constexpr (kIsE4M3<Kv> && kIsPlain) {
    params.cache = {};
    params.has_e4m3_queries = true;
  }
  // Decoding is bound by memory, so prefetch keys before the PDL wait, while memory is idle. With a mask
  // there is little to overlap: the previous kernel is the short one that builds the tile map.
  if (kDecodes && kVendor == Vendor::kNvidia && !params.mask.data) {
    const SpeculativeRowWork speculative(params, problem.grid, Shape::kRows, Shape::kKeys);
    prefetch_keys<Kv, Shape::kThreads>(params, speculative, 3 * Shape::kKeys / 2);
  }
  pdl_wait_and_trigger();
  if (kVendor == Vendor::kNvidia && !kDecodes && problem.map.is_left_out(params.batch, !kIsPlain)) return;
  const RowWork work(params, problem.grid, Shape::kRows, Shape::kKeys);
  if (work.owned == 0) return;
  attend_tile<Kv, kChannels, kKernel, !kIsPlain>(problem, work, partials, [&] {
    start_queries<Kv, Shape::kThreads>(Shape::query_tile(), params, work);
  });
}

template <class Kv, int kChannels>
Status launch_tiles(const Problem& problem, const Plan& plan, Partials partials, const Context& context) {
  const auto run = [&](auto kernel) -> Status {
    constexpr Kernel kKernel = decltype(kernel)::value;
    if constexpr (!exists(kKernel, kVendor, kChannels)) {
      return {"the chosen attention kernel is not in this build"};
    } else if constexpr (kKernel == Kernel::kHopper) {
      return launch_hopper_forward(problem, plan, partials, context);
    } else {
      return launch<attention_tile<Kv, kChannels, kKernel>>(context, plan.blocks, plan.shape.threads(),
                                                            plan.shape.shared_bytes(), problem, partials);
    }
  };
  switch (plan.kernel) {
    case Kernel::kFewRows: return run(std::integral_constant<Kernel, Kernel::kFewRows>{});
    case Kernel::kManyRows: return run(std::integral_constant<Kernel, Kernel::kManyRows>{});
    case Kernel::kPlainRows: return run(std::integral_constant<Kernel, Kernel::kPlainRows>{});
    default: return run(std::integral_constant<Kernel, Kernel::kHopper>{});
  }
}

template <class Kv>
Status forward(const AttentionParams& params, const Context& context) {
  const Plan plan = choose(params, kVendor, context.device);
  Problem problem{
      params, {plan.tiles, plan.splits, params.query_heads / params.kv_heads}, ScoreScale(params), {}};
  LANEWISE_TRY(map_tiles(params, context, problem.grid, problem.map));
  const Partials partials = allocate_partials(params, plan.splits, context);
  if (plan.kernel == Kernel::kF32) {
    LANEWISE_TRY(launch_f32_forward(problem, plan, partials, context));
  } else if (plan.kernel == Kernel::kWideHeads) {
    LANEWISE_TRY(launch_wide_forward(problem, plan, partials, context));
  } else {
    const auto run = [&](const Plan& plan) {
      problem.grid.tiles = plan.tiles;
      return with_channels(params.head_size, [&](auto channels) {
        return launch_tiles<Kv, decltype(channels)::value>(problem, plan, partials, context);
      });
    };
    LANEWISE_TRY(run(plan));
    if (plan.kernel == Kernel::kPlainRows && problem.map.ids) {
      problem.params.splits = plan.splits;
      problem.map.only_scattered = true;
      LANEWISE_TRY(run(plan_for(Kernel::kManyRows, problem.params, kVendor, context.device)));
    }
  }
  return merge_partials(params, partials, plan.splits, context);
}

}  // namespace lanewise::attention

namespace lanewise {

Status attention_forward(const AttentionParams& params, const gpu::Context& context) {
  return attention::with_kv_format(
      params, [&](auto format) { return attention::forward<decltype(format)>(params, context); });
}

}  // namespace lanewise
