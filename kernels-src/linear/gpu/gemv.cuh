// The GEMV kernel, for groups of up to 8 rows: the matmul of a decode step, which is bound by memory.
//
// Weights go from global memory to registers, and never through shared memory. A block's warps split K, and
// each keeps its 256 of the inputs in registers while it walks down N, 16 rows at a time:
//
//                warp 0    warp 1    warp 2     (K, 256 to a warp)
//              +---------+---------+---------+
//      tile 0  |  slice  |  slice  |  slice  |  multiplied: partial sums wait in shared memory
//              +---------+---------+---------+
//      tile 1  |  slice  |  slice  |  slice  |  in registers: decode, then multiply by the inputs
//              +---------+---------+---------+
//      tile 2  |  slice  |  slice  |  slice  |  128-bit loads in flight (one slice, or two of E2M1)
//              +---------+---------+---------+
//                   |         |         |
//                   +---------+---------+--> barrier --> sum over warps --> bias, activation, store
//
// That barrier comes once a segment: a run of tiles of one group, whose sums fit in shared memory. Blocks are
// persistent, and the tiles of all the groups are divided evenly among one wave of them.
//
// A Fusion adds to the prologue and the epilogue. Unfused has the members that it needs.
#pragma once

#include "linear/gpu/planar_reader.cuh"

#if defined(__HIP__)
#include "linear/gpu/planar_slice_rdna3.cuh"
#else
#include "linear/gpu/planar_slice_nvidia.cuh"
#endif

namespace lanewise::linear_gpu {

using namespace gpu;

static_assert(kGemvInputs == kSliceInputs && kGemvK == kSliceK);

constexpr int kWarpBytes = gemv_warp_bytes(kVendor);

template <class T, class Format>
using ReaderOf = SliceReader<typename SliceProduct<T, Format>::Slice, Format>;

// When a segment starts to load its weights. Inputs are needed first, but weights that may be read ahead of
// the PDL wait can overlap the previous kernel.
enum class WeightsStart { kBeforeInputs, kBesideInputs, kAfterPrologue };

struct Unfused {
  template <class Format>
  LANEWISE_DEVICE WeightsStart weights_start(const Projection& projection) const {
    const bool is_beside = kIsPacked<Format> && kVendor == Vendor::kNvidia && !projection.follows_own_kernel;
    return is_beside ? WeightsStart::kBesideInputs : WeightsStart::kBeforeInputs;
  }

  LANEWISE_DEVICE void await_inputs() const { pdl_wait_and_trigger(); }

  // May change where a SliceReader reads.
  template <class Reader>
  LANEWISE_DEVICE void aim(Reader&) const {}

  // Changes each input before it is multiplied. The warp calls it together, with vector l of the slice in
  // lane l.
  struct Prologue {
    LANEWISE_DEVICE bool is_on() const { return false; }
    LANEWISE_DEVICE void operator()(Vector16&, int) const {}
  };
  LANEWISE_DEVICE Prologue prologue(int) const { return {}; }

  // Multiplies the sums of one slice of K.
  LANEWISE_DEVICE float factor(int, int) const { return 1.0f; }

  // Writes one pair of one row's sums.
  class Finisher {
   public:
    LANEWISE_DEVICE Finisher(const Unfused&, const Projection& projection, int expert, int pair, int row)
        : epilogue_(projection, expert, pair, 0), row_(row) {}

    LANEWISE_DEVICE void operator()(float2 total) const {
      float pair[1][2] = {{total.x, total.y}};
      epilogue_.write({row_}, pair);
    }

   private:
    Epilogue<1> epilogue_;
    int row_;
  };
};

template <class T, class Format, class Fusion>
LANEWISE_DEVICE void multiply_segment(const Projection& projection, Segment segment, int first_k,
                                      const Fusion& fusion) {
  using Product = SliceProduct<T, Format>;
  using Slice = typename Product::Slice;
  constexpr int kInFlight = kSlicesInFlight<Format>;
  const int count = segment.group.count;

  // The shuffle forces the row index to load now. A later wait for it would also wait for the weights' loads,
  // and so delay the inputs'.
  const int input =
      opaque(shuffle(projection.input_index(projection.groups.row(segment.group, lane_id())), lane_id()));
  ReaderOf<T, Format> reader(projection, segment, first_k);
  fusion.aim(reader);
  Slice slices[kInFlight] = {};
  const auto start_weights = [&] {
    LANEWISE_UNROLL
    for (Slice& slice : slices) reader.read(slice);
  };
  const WeightsStart when = fusion.template weights_start<Format>(projection);
  if (when == WeightsStart::kBeforeInputs) start_weights();

  fusion.await_inputs();
  Product product;
  product.load_inputs(
      [&](int member) { return projection.x + shuffle(input, member) * projection.x_stride + first_k; },
      count, projection.size_k - first_k, warp_id() * kWarpBytes,
      [&] {
        if (when == WeightsStart::kBesideInputs) start_weights();
      },
      fusion.prologue(first_k));
  if (when == WeightsStart::kAfterPrologue) start_weights();
  // The whole block would wait for the bias, in the epilogue.
  if (kIsPacked<Format> && projection.bias.data && thread_id() < segment.tiles) {
    const int column = projection.stored_index((segment.first_tile + thread_id()) * kSlicePairs, 0);
    prefetch(projection.bias.address(int64_t{segment.group.expert} * projection.size_n + column));
  }

  float* sums = shared_at<float>(warp_id() * kWarpBytes);
  LANEWISE_NO_UNROLL
  for (int tile = 0; tile < segment.tiles; tile += kInFlight) {
    LANEWISE_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      if (i > 0 && tile + i >= segment.tiles) break;
      product.multiply(slices[i], sums + (tile + i) * kSliceRows * count, count);
      reader.read(slices[i]);
    }
  }
}

// Sums the warps' partial sums, in order. When K takes several passes, the running totals are kept in shared
// memory, after the last warp's region.
template <class Fusion>
LANEWISE_DEVICE void reduce_segment(const Projection& projection, Segment segment, int first_slice,
                                    int busy_warps, bool is_last, const Fusion& fusion) {
  // A thread finds its input by a mask, since the rest of the block waits on every instruction here.
  const uint32_t count = segment.group.count, input_bits = 32 - __clz(count - 1);
  for (uint32_t own = threadIdx.x; own < segment.tiles * kSlicePairs << input_bits; own += blockDim.x) {
    const uint32_t pair = own % kSlicePairs, input = own / kSlicePairs & ((1 << input_bits) - 1),
                   tile = own / kSlicePairs >> input_bits;
    if (input >= count) continue;
    const int row = projection.groups.row(segment.group, input);
    const typename Fusion::Finisher finish(fusion, projection, segment.group.expert,
                                           (segment.first_tile + tile) * kSlicePairs + pair, row);
    const auto part = [&](int warp) -> float2& {
      return shared_at<float2>(warp * kWarpBytes)[(tile * count + input) * kSlicePairs + pair];
    };
    float2 total = first_slice == 0 ? make_float2(0.0f, 0.0f) : part(blockDim.x / kLanes);
    LANEWISE_UNROLL
    for (int first = 0; first < kGemvWarps; first += 4) {
      if (first >= busy_warps) break;
      LANEWISE_UNROLL
      for (int warp = first; warp < first + 4; ++warp) {
        const float2 sums = warp < busy_warps ? part(warp) : make_float2(0.0f, 0.0f);
        const float factor = warp < busy_warps ? fusion.factor(first_slice + warp, row) : 1.0f;
        total = make_float2(total.x + sums.x * factor, total.y + sums.y * factor);
      }
    }
    if (is_last) {
      finish(total);
    } else {
      part(blockDim.x / kLanes) = total;
    }
  }
}

// The block's share of all the groups' tiles.
class SegmentQueue {
 public:
  LANEWISE_DEVICE explicit SegmentQueue(const Projection& projection, uint32_t block = blockIdx.x,
                                        uint32_t blocks = gridDim.x)
      : groups_(projection.groups), group_tiles_(ceil_div(projection.size_n, kSliceRows)) {
    const uint32_t total = groups_.count() * group_tiles_;
    const uint32_t share = total / blocks, extra = total % blocks;
    next_ = block * share + lesser(block, extra);
    end_ = next_ + share + (block < extra);
  }

  LANEWISE_DEVICE bool empty() const { return next_ == end_; }

  LANEWISE_DEVICE Segment pop() {
    const Group group = groups_[next_ / group_tiles_];
    const uint32_t first = next_ % group_tiles_, room = kWarpBytes / 4 / kSliceRows / greater(group.count, 1);
    const uint32_t tiles = lesser(lesser(end_ - next_, group_tiles_ - first), room);
    next_ += tiles;
    return {group, static_cast<int>(first), static_cast<int>(tiles)};
  }

 private:
  const Groups& groups_;
  uint32_t group_tiles_, next_, end_;
};

// The launch bound sets the register budget. gfx11-generic is compiled for chips with a third fewer
// registers, and would spill if more than one full block had to fit.
#if defined(__gfx11_generic__)
constexpr int kResidentWarps = kGemvWarps;
#else
constexpr int kResidentWarps = resident_gemv_warps(kVendor);
#endif

template <class T, class Format, class Fusion>
LANEWISE_DEVICE void multiply_segments(const Projection& projection, SegmentQueue queue,
                                       const Fusion& fusion) {
  const int pass_k = blockDim.x / kLanes * kSliceK;
  // A shuffle shows ptxas that the warp stays together, so that it can keep the loop's state in uniform
  // registers.
  const int warp = kIsPlanar<Format> && kVendor == Vendor::kNvidia ? shuffle(warp_id(), 0) : warp_id();
  while (!queue.empty()) {
    const Segment segment = queue.pop();
    if (segment.group.count == 0) continue;
    for (int k = 0; k < projection.size_k; k += pass_k) {
      const int busy_warps = ceil_div(lesser(projection.size_k - k, pass_k), kSliceK);
      if (warp < busy_warps) multiply_segment<T, Format>(projection, segment, k + warp * kSliceK, fusion);
      sync_block();
      reduce_segment(projection, segment, k / kSliceK, busy_warps, k + pass_k >= projection.size_k, fusion);
      sync_block();
    }
  }
}

}  // namespace lanewise::linear_gpu
