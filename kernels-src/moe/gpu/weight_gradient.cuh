// The gradient of experts' weights on the GPU: for each expert, a GEMM whose K runs over that expert's slots.
// The slots are listed in order and one block sums them all, so the bits never vary.
#pragma once

#include "arch/gpu.cuh"
#include "moe/params.h"

namespace lanewise::moe {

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

// A warp sums 32 rows of the block's tile of the weight, for all of its columns.
inline constexpr bool kIsRdna3 = kVendor == Vendor::kRdna3;
inline constexpr int kWarps = kIsRdna3 ? 8 : 4, kThreads = kWarps * kLanes, kStages = kIsRdna3 ? 2 : 4;
inline constexpr int kTileRows = 32 * kWarps, kTileColumns = 128, kStageSlots = 32;

using GradTile = MnMajorTile<kStageSlots, kTileRows>;
using InputTile = MnMajorTile<kStageSlots, kTileColumns>;
using Sums = Accumulator[2][kTileColumns / 16];

inline constexpr uint32_t kStageBytes = GradTile::kBytes + InputTile::kBytes;
inline constexpr int kStagingStride = kTileColumns + kVectorElements;  // Padded against bank conflicts.
inline constexpr uint32_t kStagingBytes = 16 * kStagingStride * sizeof(uint16_t);

// An expert has few slots, so a block takes a run of tiles, and copies for the next while it writes one. LDS
// has no room for that: there a run is one tile, and the epilogue reuses the stages.
inline constexpr int kLongestRun = kIsRdna3 ? 1 : 8;
inline constexpr uint32_t kStagingBase = kLongestRun > 1 ? kStages * kStageBytes : 0;
inline constexpr uint32_t kSharedBytes =
    greater(kStages * kStageBytes, kStagingBase + kWarps * kStagingBytes);

// Gathers some features of an expert's slots, a stage at a time, once for each tile of a run. Each tile
// starts kFeatureStep further on. What lies past the end of the slots, the features or the run arrives as
// zeros.
template <class Tile, int SlotList::Slot::* kRow, int kFeatureStep>
class SlotLoader {
 public:
  LANEWISE_DEVICE SlotLoader(const SlotRows& rows, int first_feature, const SlotList::Slot* slots, int count,
                             int tiles)
      : data_(static_cast<const uint16_t*>(rows.data) + first_feature),
        stride_(rows.stride),
        features_(rows.features - first_feature),
        slots_(slots),
        count_(count),
        tiles_(tiles) {
    look_up();
  }

  LANEWISE_DEVICE void start(uint32_t base) {
    LANEWISE_UNROLL
    for (int i = 0; i < Copy::kVectors; ++i) {
      const int row = rows_[i / Copy::kPanels], feature = Copy::vector(i) * kVectorElements;
      copy_.start(Tile{{base}}, i, data_ + row * stride_ + feature, row >= 0 && feature < features_);
    }
    if ((first_slot_ += kStageSlots) >= count_) {
      first_slot_ = 0;
      data_ += kFeatureStep;
      features_ -= kFeatureStep;
      if (--tiles_ == 0) count_ = 0;
    }
    look_up();  // A stage ahead, so that no copy waits for its address.
  }

  LANEWISE_DEVICE void finish(uint32_t base) { copy_.finish(Tile{{base}}); }

 private:
  using Copy = TileCopy<Tile, kThreads>;

  LANEWISE_DEVICE void look_up() {
    LANEWISE_UNROLL
    for (int i = 0; i < Copy::kOwnRows; ++i) {
      const int slot = first_slot_ + Copy::row(i * Copy::kPanels);
      rows_[i] = slot < count_ ? slots_[slot].*kRow : -1;
    }
  }

  Copy copy_;
  const uint16_t* data_;
  int64_t stride_;
  int features_;
  const SlotList::Slot* slots_;
  int count_, tiles_, first_slot_ = 0, rows_[Copy::kOwnRows];
};

// Rounds 16 rows of a warp's sums, and passes them through shared memory so that each store is a vector.
template <class T>
LANEWISE_DEVICE void write_rows(const Accumulator (&sums)[kTileColumns / 16], uint16_t* out, int stride,
                                int rows, int columns) {
  uint16_t* staging = shared_at<uint16_t>(kStagingBase + warp_id() * kStagingBytes);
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

// A block's run of tiles, side by side. multiply(sums, grads, inputs, start_copies) adds one stage, and calls
// its last argument once.
template <class T, class Multiply>
LANEWISE_DEVICE void sum_tiles(const WeightGradientParams& params, SlotList list, int run,
                               Multiply multiply) {
  const int n = params.grad.features, k = params.x.features;
  const uint32_t across = ceil_div(k, run * kTileColumns), down = ceil_div(n, kTileRows);
  const int expert = blockIdx.x / across / down, first_row = blockIdx.x / across % down * kTileRows;
  const int first_column = blockIdx.x % across * run * kTileColumns;
  const int tiles = kLongestRun == 1 ? 1 : lesser(run, ceil_div(k - first_column, kTileColumns));
  pdl_wait_and_trigger();
  const SlotList::Range range = list.ranges[expert];
  const SlotList::Slot* slots = list.slots + range.first;
  SlotLoader<GradTile, &SlotList::Slot::grad_row, 0> grads(params.grad, first_row, slots, range.count, tiles);
  SlotLoader<InputTile, &SlotList::Slot::x_row, kTileColumns> inputs(params.x, first_column, slots,
                                                                     range.count, tiles);

  constexpr int kAhead = kStages - 1;
  const auto stage = [](uint32_t step) { return step % kStages * kStageBytes; };
  const auto start = [&](int step) {
    grads.start(stage(step));
    inputs.start(stage(step) + GradTile::kBytes);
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
  LANEWISE_NO_UNROLL
  for (int tile = 0, step = 0; tile < tiles; ++tile) {
    Sums sums = {};
    LANEWISE_NO_UNROLL
    for (int slot = 0; slot < range.count; slot += kStageSlots, ++step) {
      wait_for_copies<kAhead - 1>();
      sync_block();
      multiply(sums, GradTile{{stage(step)}}, InputTile{{stage(step) + GradTile::kBytes}},
               [&] { start(step + kAhead); });
      finish(step + kAhead);
    }
    if constexpr (kLongestRun == 1) sync_block();

    const int column = first_column + tile * kTileColumns;
    LANEWISE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = first_row + 32 * warp_id() + 16 * half;
      uint16_t* out = static_cast<uint16_t*>(params.out) + (int64_t{expert} * n + row) * k + column;
      write_rows<T>(sums[half], out, k, n - row, k - column);
    }
  }
  wait_for_copies<0>();
}

template <auto kKernel>
Status launch_runs(const WeightGradientParams& params, SlotList list, const Context& context) {
  constexpr int kBlocksForEachSm = 8;  // Enough to even out the experts.
  const int64_t bands = int64_t{params.experts} * ceil_div(params.grad.features, kTileRows);
  const int across = ceil_div(params.x.features, kTileColumns);
  const int run = static_cast<int>(
      clamped<int64_t>(bands * across / (kBlocksForEachSm * context.device.sm_count), 1, kLongestRun));
  return launch<kKernel>(context, bands * ceil_div(across, run), kThreads, kSharedBytes, params, list, run);
}

Status launch_hopper_runs(const WeightGradientParams& params, SlotList list, const Context& context);

}  // namespace lanewise::moe
