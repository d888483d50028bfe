// The streaming linear kernel, for groups of up to 8 rows.
//
// Weights go from global memory straight to the multiplier. Each warp keeps one 256-deep slice of the inputs
// in registers, and walks down the weights 16 rows at a time, leaving its partial sums in shared memory. So
// warps meet only at the end of a segment: a run of tiles with the same group. The tiles of all the groups
// are dealt evenly to one wave of blocks.
#include "linear/projection.cuh"

namespace lanewise::linear_gpu {

using namespace gpu;

static_assert(kStreamInputs == kSliceInputs && kStreamDepth == kSliceDepth);

constexpr int kWarpBytes = stream_warp_bytes(kVendor);

struct Segment {
  Group group;
  int first_tile, tiles;
};

// A warp's slices of a segment's weights, in order.
template <class Slice, bool kIsMxfp4>
class SliceReader {
 public:
  LANEWISE_DEVICE SliceReader(const Projection& projection, Segment segment, int first_k) {
    const Weights& weights = projection.weights;
    const int first = segment.first_tile * kSliceRows, piece = first_k / Slice::kPieceDepth + Slice::piece(0);
    const int step = projection.stored_index(kSliceRows);
    data_step_ = step * weights.line_stride;
    scale_step_ = step * weights.scale_line_stride;
    rows_left_ = lesser(projection.width - first, segment.tiles * kSliceRows) - Slice::row(0);
    pieces_left_ = projection.depth / Slice::kPieceDepth - piece;
    LANEWISE_UNROLL
    for (int r = 0; r < Slice::kRows; ++r) {
      const int line = projection.stored_index(first + Slice::row(r));
      data_[r] = weights.data + segment.group.expert * weights.expert_stride + line * weights.line_stride +
                 piece * kPieceBytes;
      scales_[r] = weights.scales + segment.group.expert * weights.scale_expert_stride +
                   line * weights.scale_line_stride + piece;
    }
  }

  // Pieces past the depth are left as they were, which is zero. So are rows past the end, which nobody reads.
  LANEWISE_DEVICE void read(Slice& slice) {
    advance([&](int r, int p) {
      slice.pieces[r][p] = load_streaming(data_[r] + p * Slice::kPieceStep * kPieceBytes);
      if constexpr (kIsMxfp4)
        slice.scales[r * Slice::kPieces + p] = load_byte(scales_[r] + p * Slice::kPieceStep);
    });
  }

  LANEWISE_DEVICE void prefetch_next() {
    advance([&](int r, int p) {
      prefetch(data_[r] + p * Slice::kPieceStep * kPieceBytes);
      if (kIsMxfp4 && p == 0) prefetch(scales_[r]);
    });
  }

 private:
  template <class Visit>
  LANEWISE_DEVICE void advance(Visit visit) {
    LANEWISE_UNROLL
    for (int r = 0; r < Slice::kRows; ++r) {
      LANEWISE_UNROLL
      for (int p = 0; p < Slice::kPieces; ++p) {
        if (r * (kSliceRows / Slice::kRows) < rows_left_ && p * Slice::kPieceStep < pieces_left_) visit(r, p);
      }
      data_[r] += data_step_;
      scales_[r] += scale_step_;
    }
    rows_left_ -= kSliceRows;
  }

  const uint8_t* data_[Slice::kRows];
  const uint8_t* scales_[Slice::kRows];
  int64_t data_step_, scale_step_;
  int rows_left_, pieces_left_;
};

template <class T, bool kIsMxfp4>
LANEWISE_DEVICE void multiply_segment(const Projection& projection, Segment segment, int first_k) {
  using Product = SliceProduct<T, kIsMxfp4>;
  using Slice = typename Product::Slice;
  // A dense slice is four times the bytes and almost no work, so one in flight is plenty.
  constexpr int kInFlight = kIsMxfp4 ? 2 : 1;
  const int count = segment.group.count;

  const int row = projection.groups.row(segment.group, lane_id());
  SliceReader<Slice, kIsMxfp4> reader(projection, segment, first_k);
  Slice slices[kInFlight] = {};
  LANEWISE_UNROLL
  for (Slice& slice : slices) reader.read(slice);

  follow_previous_kernel();
  Product product;
  product.load_inputs([&](int member) { return projection.input(shuffle(row, member)) + first_k; }, count,
                      projection.depth - first_k, warp_id() * kWarpBytes);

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

// Sums the warps' parts in order. Between passes over the depth, totals wait in the room after the last
// warp's.
LANEWISE_DEVICE void reduce_segment(const Projection& projection, Segment segment, int busy_warps,
                                    bool is_first, bool is_last) {
  const int count = segment.group.count, pairs = segment.tiles * kSliceRows / 2;
  float2* totals = shared_at<float2>(blockDim.x / kLanes * kWarpBytes);
  for (int i = thread_id(); i < pairs * count; i += blockDim.x) {
    const int member = i / pairs;
    const int row = projection.groups.row(segment.group, member);
    const PairWriter writer(projection, segment.group.expert, segment.first_tile * kSliceRows / 2 + i % pairs,
                            0);
    const float* first =
        shared_at<float>(0) + (writer.first - segment.first_tile * kSliceRows) * count + member;
    const float* second = first + (writer.second - writer.first) * count;
    float2 total = is_first ? make_float2(0.0f, 0.0f) : totals[i];
#pragma unroll 4
    for (int warp = 0; warp < busy_warps; ++warp) {
      total.x += first[warp * (kWarpBytes / 4)];
      total.y += second[warp * (kWarpBytes / 4)];
    }
    if (is_last) {
      writer.with_store([&](auto store) { store(true, row, total.x, total.y); });
    } else {
      totals[i] = total;
    }
  }
}

// The block's share of all the groups' tiles.
class SegmentQueue {
 public:
  LANEWISE_DEVICE explicit SegmentQueue(const Projection& projection)
      : groups_(projection.groups), group_tiles_(ceil_div(projection.width, kSliceRows)) {
    const uint32_t total = groups_.count() * group_tiles_;
    const uint32_t share = total / gridDim.x, extra = total % gridDim.x;
    next_ = blockIdx.x * share + lesser<uint32_t>(blockIdx.x, extra);
    end_ = next_ + share + (blockIdx.x < extra);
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

template <class T, bool kIsMxfp4>
__global__ void __launch_bounds__(kStreamWarps* kLanes) linear_stream(Projection projection) {
  if (!projection.follows_own_kernel) {
    if (!projection.groups.ids.data) {
      SliceReader<typename SliceProduct<T, kIsMxfp4>::Slice, kIsMxfp4> reader(
          projection, SegmentQueue(projection).pop(), warp_id() * kSliceDepth);
      reader.prefetch_next();
      reader.prefetch_next();
    }
    follow_previous_kernel();
  }
  const int pass_depth = blockDim.x / kLanes * kSliceDepth;
  for (SegmentQueue queue(projection); !queue.empty();) {
    const Segment segment = queue.pop();
    if (segment.group.count == 0) continue;
    for (int k = 0; k < projection.depth; k += pass_depth) {
      const int busy_warps = ceil_div(lesser(projection.depth - k, pass_depth), kSliceDepth);
      if (warp_id() < busy_warps)
        multiply_segment<T, kIsMxfp4>(projection, segment, k + warp_id() * kSliceDepth);
      sync_block();
      reduce_segment(projection, segment, busy_warps, k == 0, k + pass_depth >= projection.depth);
      sync_block();
    }
  }
  // A block with nothing to do must not let later kernels overtake the previous one.
  follow_previous_kernel();
}

Status launch_stream(const Projection& projection, const Context& context) {
  const StreamShape shape = stream_shape(kVendor, projection.depth);
  const int64_t tiles = int64_t{projection.groups.max_count} * ceil_div(projection.width, kSliceRows);
  if (tiles > INT32_MAX) return {"the call has more tiles than the streaming kernel can count"};
  const int64_t blocks = lesser<int64_t>(tiles, context.device.processors * shape.blocks_per_processor);
  return with_element_type(projection.dtype, [&](auto type) {
    using T = decltype(type);
    const auto run = is_mxfp4(projection.layout) ? launch<linear_stream<T, true>, Projection>
                                                 : launch<linear_stream<T, false>, Projection>;
    return run(context, blocks, shape.warps * kLanes, shape.shared_bytes, projection);
  });
}

}  // namespace lanewise::linear_gpu
