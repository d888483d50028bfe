// The gradient of experts' weights on the GPU: for each expert, a GEMM whose K runs over that expert's slots.
// The slots are listed in order and one block sums them all, so the bits never vary.
#include "arch/gpu.cuh"
#include "moe/params.h"

namespace lanewise {
namespace moe {

using namespace gpu;

// The slots of expert e are slots[ranges[e].first] onwards. Each is given as the two rows that it reads.
struct SlotList {
  struct Range {
    int first, count;
  };
  struct Slot {
    int grad_row, x_row;
  };

  Range* ranges;
  Slot* slots;
};

constexpr int kListThreads = 512, kListWarps = kListThreads / kLanes;

// A stable sort by expert. A block lists one expert's slots, and a thread scans a run of the ids.
__global__ void __launch_bounds__(kListThreads) list_slots(WeightGradientParams params, SlotList list) {
  pdl_wait_and_trigger();
  const int expert = blockIdx.x, share = ceil_div(params.slots, kListThreads);
  const int begin = thread_id() * share, end = lesser(begin + share, params.slots);
  int earlier = 0, own = 0;
#pragma unroll 8
  for (int slot = begin; slot < end; ++slot) {
    const int64_t id = params.ids[slot];
    earlier += id >= 0 && id < expert;
    own += id == expert;
  }
  int* room = shared_at<int>(0);
  const int before = sum_before(own, room);
  earlier += sum_before(earlier, room + kListWarps);
  int& first = room[2 * kListWarps];
  if (thread_id() == kListThreads - 1) {
    first = earlier;
    list.ranges[expert] = {earlier, before + own};
  }
  sync_block();
  SlotList::Slot* next = list.slots + first + before;
  for (int slot = begin; own > 0; ++slot) {
    if (params.ids[slot] != expert) continue;
    *next++ = {slot / params.grad.slots_per_row, slot / params.x.slots_per_row};
    --own;
  }
}

// A warp sums 32 rows of the block's tile of the weight, for all of its columns.
constexpr bool kIsRdna3 = kVendor == Vendor::kRdna3;
constexpr int kWarps = kIsRdna3 ? 8 : 4, kThreads = kWarps * kLanes, kStages = kIsRdna3 ? 2 : 4;
constexpr int kTileRows = 32 * kWarps, kTileColumns = 128, kStageSlots = 32;

using GradTile = MnMajorTile<kStageSlots, kTileRows>;
using InputTile = MnMajorTile<kStageSlots, kTileColumns>;
using Sums = Accumulator[2][kTileColumns / 16];

constexpr uint32_t kStageBytes = GradTile::kBytes + InputTile::kBytes;
constexpr int kStagingStride = kTileColumns + kVectorElements;  // Padded against bank conflicts.
constexpr uint32_t kStagingBytes = 16 * kStagingStride * sizeof(uint16_t);
static_assert(kWarps * kStagingBytes <= kStages * kStageBytes);

// Gathers some features of an expert's slots, a stage at a time. What lies past either's end arrives as
// zeros.
template <class Tile, int SlotList::Slot::* kRow>
class SlotLoader {
 public:
  LANEWISE_DEVICE SlotLoader(const SlotRows& rows, int first_feature, const SlotList::Slot* slots, int count)
      : data_(static_cast<const uint16_t*>(rows.data) + first_feature),
        stride_(rows.stride),
        features_(rows.features - first_feature),
        slots_(slots),
        count_(count) {
    look_up(0);
  }

  LANEWISE_DEVICE void start(uint32_t base, int first_slot) {
    LANEWISE_UNROLL
    for (int i = 0; i < Copy::kVectors; ++i) {
      const int row = rows_[i / Copy::kPanels], feature = Copy::vector(i) * kVectorElements;
      copy_.start(Tile{{base}}, i, data_ + row * stride_ + feature, row >= 0 && feature < features_);
    }
    look_up(first_slot + kStageSlots);  // A stage ahead, so that no copy waits for its address.
  }

  LANEWISE_DEVICE void finish(uint32_t base) { copy_.finish(Tile{{base}}); }

 private:
  using Copy = TileCopy<Tile, kThreads>;

  LANEWISE_DEVICE void look_up(int first_slot) {
    LANEWISE_UNROLL
    for (int i = 0; i < Copy::kOwnRows; ++i) {
      const int slot = first_slot + Copy::row(i * Copy::kPanels);
      rows_[i] = slot < count_ ? slots_[slot].*kRow : -1;
    }
  }

  Copy copy_;
  const uint16_t* data_;
  int64_t stride_;
  int features_;
  const SlotList::Slot* slots_;
  int count_, rows_[Copy::kOwnRows];
};

template <class T>
LANEWISE_DEVICE void multiply_stage(Sums& sums, uint32_t stage) {
  const GradTile grads{{stage}};
  const InputTile inputs{{stage + GradTile::kBytes}};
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
}

// Rounds 16 rows of a warp's sums, and passes them through shared memory so that each store is a vector.
template <class T>
LANEWISE_DEVICE void write_rows(const Accumulator (&sums)[kTileColumns / 16], uint16_t* out, int stride,
                                int rows, int columns) {
  uint16_t* staging = shared_at<uint16_t>(warp_id() * kStagingBytes);
  LANEWISE_UNROLL
  for (int j = 0; j < kTileColumns / 16; ++j) {
    LANEWISE_UNROLL
    for (int i = 0; i < Accumulator::kValues; i += 2) {
      const uint32_t pair = pack<T>(sums[j].values[i], sums[j].values[i + 1]);
      uint16_t* row = staging + Accumulator::row(Accumulator::slot_of(i)) * kStagingStride + 16 * j;
      if constexpr (Accumulator::column_step(1) == 1) {
        *reinterpret_cast<uint32_t*>(row + Accumulator::column(i)) = pair;
      } else {
        row[Accumulator::column(i)] = static_cast<uint16_t>(pair);
        row[Accumulator::column(i + 1)] = static_cast<uint16_t>(pair >> 16);
      }
    }
  }
  sync_warp();
  constexpr int kAcross = kTileColumns / kVectorElements;
  const int column = lane_id() % kAcross * kVectorElements;
  LANEWISE_UNROLL
  for (int first = 0; first < 16; first += kLanes / kAcross) {
    const int row = first + lane_id() / kAcross;
    const Vector16 vector = *reinterpret_cast<const Vector16*>(staging + row * kStagingStride + column);
    if (row < rows && column < columns) *reinterpret_cast<Vector16*>(out + row * stride + column) = vector;
  }
  sync_warp();
}

template <class T>
__global__ void LANEWISE_BLOCKS_OF(kThreads, 2)
    weight_gradient_gemm(WeightGradientParams params, SlotList list) {
  const int n = params.grad.features, k = params.x.features;
  const uint32_t across = ceil_div(k, kTileColumns), down = ceil_div(n, kTileRows);
  const int expert = blockIdx.x / across / down;
  const int first_row = blockIdx.x / across % down * kTileRows,
            first_column = blockIdx.x % across * kTileColumns;
  pdl_wait_and_trigger();
  const auto [first, count] = list.ranges[expert];
  SlotLoader<GradTile, &SlotList::Slot::grad_row> grads(params.grad, first_row, list.slots + first, count);
  SlotLoader<InputTile, &SlotList::Slot::x_row> inputs(params.x, first_column, list.slots + first, count);

  constexpr int kAhead = kStages - 1;
  const auto stage = [](uint32_t step) { return step % kStages * kStageBytes; };
  const auto start = [&](int step) {
    grads.start(stage(step), step * kStageSlots);
    inputs.start(stage(step) + GradTile::kBytes, step * kStageSlots);
    commit_copies();
  };
  const auto finish = [&](int step) {
    grads.finish(stage(step));
    inputs.finish(stage(step) + GradTile::kBytes);
  };
  LANEWISE_NO_UNROLL
  for (int step = 0; step < kAhead; ++step) {
    start(step);
    finish(step);
  }
  Sums sums = {};
  LANEWISE_NO_UNROLL
  for (int step = 0; step * kStageSlots < count; ++step) {
    wait_for_copies<kAhead - 1>();
    sync_block();
    start(step + kAhead);
    multiply_stage<T>(sums, stage(step));
    finish(step + kAhead);
  }
  wait_for_copies<0>();
  sync_block();

  LANEWISE_UNROLL
  for (int half = 0; half < 2; ++half) {
    const int row = first_row + 32 * warp_id() + 16 * half;
    uint16_t* out = static_cast<uint16_t*>(params.out) + (int64_t{expert} * n + row) * k + first_column;
    write_rows<T>(sums[half], out, k, n - row, k - first_column);
  }
}

}  // namespace moe

Status weight_gradient(const WeightGradientParams& params, const gpu::Context& context) {
  using namespace moe;
  const SlotList list{context.scratch.allocate<SlotList::Range>(params.experts),
                      context.scratch.allocate<SlotList::Slot>(params.slots)};
  LANEWISE_TRY(launch<list_slots>(context, params.experts, kListThreads, (2 * kListWarps + 1) * sizeof(int),
                                  params, list));
  const int64_t tiles = int64_t{params.experts} * ceil_div(params.grad.features, kTileRows) *
                        ceil_div(params.x.features, kTileColumns);
  return with_element_type(params.dtype, [&](auto type) {
    return launch<weight_gradient_gemm<decltype(type)>>(context, tiles, kThreads, kStages * kStageBytes,
                                                        params, list);
  });
}

}  // namespace lanewise
