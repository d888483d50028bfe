// The gradient of experts' weights: the sort, and the GEMM on the portable multiply.
#include "moe/gpu/weight_gradient.cuh"

namespace lanewise {
namespace moe {

constexpr int kListThreads = 1024, kListWarps = kListThreads / kLanes, kIdsEach = 4;

// A stable sort by expert. A block lists one expert's slots.
__global__ void __launch_bounds__(kListThreads) list_slots(WeightGradientParams params, SlotList list) {
  pdl_wait_and_trigger();
  const int expert = blockIdx.x;
  int* room = shared_at<int>(0);
  int& next = room[kListWarps];
  // Gives each thread `count` places in the list, after those of the threads before it.
  const auto take_places = [&](int count) {
    const int taken = next, place = taken + sum_before(count, room);
    sync_block();
    if (thread_id() == kListThreads - 1) next = place + count;
    sync_block();
    return place;
  };
  if (thread_id() == 0) next = 0;
  sync_block();

  int earlier = 0;
#pragma unroll 8
  for (int slot = thread_id(); slot < params.slots; slot += kListThreads) {
    const int64_t id = params.ids[slot];
    earlier += id >= 0 && id < expert;
  }
  take_places(earlier);
  const int first = next;

  for (int done = 0; done < params.slots; done += kListThreads * kIdsEach) {
    const int begin = done + thread_id() * kIdsEach;
    bool is_own[kIdsEach];
    int count = 0;
    LANEWISE_UNROLL
    for (int i = 0; i < kIdsEach; ++i) {
      const bool names_it = params.ids[lesser(begin + i, params.slots - 1)] == expert;
      count += is_own[i] = names_it && begin + i < params.slots;
    }
    SlotList::Slot* to = list.slots + take_places(count);
    LANEWISE_UNROLL
    for (int i = 0; i < kIdsEach; ++i) {
      if (is_own[i]) *to++ = {(begin + i) / params.grad.slots_per_row, (begin + i) / params.x.slots_per_row};
    }
  }
  if (thread_id() == 0) list.ranges[expert] = {first, next - first};
}

template <class T>
__global__ void LANEWISE_BLOCKS_OF(kThreads, 2)
    weight_gradient_gemm(WeightGradientParams params, SlotList list, int run) {
  sum_tiles<T>(params, list, run, [](Sums& sums, GradTile grads, InputTile inputs, auto start_copies) {
    start_copies();
    LANEWISE_UNROLL
    for (int k = 0; k < kStageSlots; k += 16) {
      const FragmentA upper = grads.load<FragmentA>(32 * warp_id(), k);
      const FragmentA lower = grads.load<FragmentA>(32 * warp_id() + 16, k);
      LANEWISE_UNROLL
      for (int j = 0; j < kTileColumns / 16; ++j) {
        const FragmentB input = inputs.load<FragmentB>(16 * j, k);
        multiply_add<T>(sums[0][j], upper, input);
        multiply_add<T>(sums[1][j], lower, input);
        limit_lookahead();
      }
    }
  });
}

}  // namespace moe

Status weight_gradient(const WeightGradientParams& params, const gpu::Context& context) {
  using namespace moe;
  const SlotList list{context.scratch.allocate<SlotList::Range>(params.experts),
                      context.scratch.allocate<SlotList::Slot>(params.slots)};
  LANEWISE_TRY(launch<list_slots>(context, params.experts, kListThreads, (kListWarps + 1) * sizeof(int),
                                  params, list));
  if constexpr (kVendor == Vendor::kNvidia) {
    if (context.device.has_wgmma && params.dtype == DType::kBF16)
      return launch_hopper_runs(params, list, context);
  }
  return with_element_type(params.dtype, [&](auto type) {
    return launch_runs<weight_gradient_gemm<decltype(type)>>(params, list, context);
  });
}

}  // namespace lanewise
