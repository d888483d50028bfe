// The GEMV kernel with a prologue and an epilogue: an RMS norm before it, and a SwiGLU or a residual after.
// One launch takes up to three matrices, and each block works on one of them.
//
// A true norm would need a pass over x and a barrier before any multiply. Instead each warp normalizes its
// own 256 of K, which keeps f16 in range, and the epilogue exchanges those scales for the whole row's.
#include "arch/values.cuh"
#include "decoder/params.h"
#include "linear/gpu/gemv.cuh"

namespace lanewise::linear_gpu {

struct FusedProjection {
  Projection parts[3];
  int first_blocks[4];  // Of each part, and then the grid's size.
  Norm norm;
  Residual residual;
  int64_t up_gap, up_scale_gap;  // From where a fused gate and up would have its up, to where it is.
  uint32_t statistics;           // In shared memory: a SliceStatistics for each slice and input.
};

struct SliceStatistics {
  float squares, rms;
};

template <class T, class Product>
class SliceNorm {
 public:
  LANEWISE_DEVICE SliceNorm(const FusedProjection& fused, int first_k) : fused_(fused), first_k_(first_k) {
    LANEWISE_UNROLL
    for (int i = 0; i < Product::kLaneVectors; ++i) {
      const int k = first_k + Product::input_k(i);
      const uint16_t* weight = static_cast<const uint16_t*>(fused.norm.weight);
      weights_[i] = is_on() && k < fused.parts[0].size_k ? load_global<Vector16>(weight + k) : Vector16{};
    }
  }

  LANEWISE_DEVICE bool is_on() const { return fused_.norm.weight != nullptr; }

  LANEWISE_DEVICE void operator()(Vector16 (&x)[Product::kLaneVectors], int input) const {
    float squares = 0.0f;
    LANEWISE_UNROLL
    for (const Vector16& vector : x) squares += sum_of_squares(widened<T>(vector));
    squares = reduce_lanes<Product::kInputLanes>(squares, Sum{});
    const float mean = squares / kSliceK + greater(fused_.norm.epsilon, 1e-30f), scale = rsqrtf(mean);
    if (lane_id() == 0)
      shared_at<SliceStatistics>(fused_.statistics)[first_k_ / kSliceK * kSliceInputs + input] = {
          squares, mean * scale};
    LANEWISE_UNROLL
    for (int i = 0; i < Product::kLaneVectors; ++i)
      x[i] = narrowed<T>(scaled(widened<T>(x[i]), scale, widened<T>(weights_[i]), fused_.norm.weight_offset));
  }

 private:
  const FusedProjection& fused_;
  int first_k_;
  Vector16 weights_[Product::kLaneVectors];
};

// The hooks of gemv.cuh.
template <class T>
struct Fusion {
  const FusedProjection& fused;

  template <class Reader>
  LANEWISE_DEVICE void aim(Reader& reader) const {
    reader.shift_odd_rows(fused.up_gap, fused.up_scale_gap);
  }

  template <class Product>
  LANEWISE_DEVICE SliceNorm<T, Product> prologue(int first_k) const {
    return {fused, first_k};
  }

  LANEWISE_DEVICE SliceStatistics statistics(int slice, int input) const {
    return shared_at<SliceStatistics>(fused.statistics)[slice * kSliceInputs + input];
  }

  LANEWISE_DEVICE float factor(int slice, int input) const {
    return fused.norm.weight ? statistics(slice, input).rms : 1.0f;
  }

  class Finisher {
   public:
    // Loads first, so that the sum over warps hides the latency.
    LANEWISE_DEVICE Finisher(const Fusion& fusion, const Projection& projection, int, int pair, int row)
        : fusion_(fusion), projection_(projection), pair_(pair), row_(row) {
      LANEWISE_UNROLL
      for (int side = 0; side < 2; ++side) {
        const int column = lesser(2 * pair + side, projection.size_n - 1);
        const void* residual = fusion.fused.residual.data;
        biases_[side] = projection.bias.data ? load_float(projection.bias, column) : 0.0f;
        residuals_[side] =
            residual ? load_float({residual, kDType}, int64_t{row} * projection.size_n + column) : 0.0f;
      }
    }

    LANEWISE_DEVICE void operator()(float2 total) const {
      const int size_n = projection_.size_n;
      if (2 * pair_ >= size_n) return;
      const float scale = row_scale(), sums[2] = {total.x * scale + biases_[0], total.y * scale + biases_[1]};
      if (projection_.gated)
        return store_float(projection_.out, kDType, int64_t{row_} * (size_n / 2) + pair_,
                           swiglu()(sums[0], sums[1]));
      LANEWISE_UNROLL
      for (int side = 0; side < 2; ++side) {
        if (2 * pair_ + side >= size_n) continue;
        store_float(projection_.out, kDType, int64_t{row_} * size_n + 2 * pair_ + side,
                    fmaf(sums[side], fusion_.fused.residual.scale, residuals_[side]));
      }
    }

   private:
    static constexpr DType kDType = kIsBF16<T> ? DType::kBF16 : DType::kF16;

    LANEWISE_DEVICE float row_scale() const {
      const Norm& norm = fusion_.fused.norm;
      if (!norm.weight) return 1.0f;
      float squares = 0.0f;
#pragma unroll 4
      for (int slice = 0; slice * kSliceK < projection_.size_k; ++slice)
        squares += fusion_.statistics(slice, row_).squares;
      return rsqrtf(squares / projection_.size_k + norm.epsilon);
    }

    const Fusion& fusion_;
    const Projection& projection_;
    int pair_, row_;
    float biases_[2], residuals_[2];
  };
};

// The previous kernel is short and reads little, so memory is idle until the PDL wait ends.
template <bool kIsMxfp4>
LANEWISE_DEVICE void prefetch_segment(const FusedProjection& fused, const Projection& projection,
                                      Segment segment) {
  constexpr int kMostBytes = 96 * 1024, kLineBytes = 128;
  const int row_bytes = kIsMxfp4 ? projection.size_k / 2 : projection.size_k * 2;
  const int rows = lesser(rows_of(projection, segment), kMostBytes / row_bytes);
  for (int row = thread_id(); row < rows; row += blockDim.x) {
    const RowCursor cursor(projection, segment, row, 0);
    prefetch(cursor.data + row % 2 * fused.up_gap, row_bytes);
    for (int at = 0; kIsMxfp4 && at < projection.size_k / mxfp4::kBlockSize; at += kLineBytes)
      prefetch(cursor.scales + row % 2 * fused.up_scale_gap + at);
    if (projection.bias.data && row % kSliceRows == 0)
      prefetch(projection.bias.address(segment.first_tile * kSliceRows + row));
  }
  for (int k = thread_id() * kLineBytes / 2; fused.norm.weight && k < projection.size_k;
       k += blockDim.x * kLineBytes / 2)
    prefetch(static_cast<const uint16_t*>(fused.norm.weight) + k);
}

template <class T, bool kIsMxfp4>
__global__ void __launch_bounds__(kResidentWarps* kLanes)
    fused_gemv(LANEWISE_IN_PLACE FusedProjection fused) {
  const int block = blockIdx.x, part = (block >= fused.first_blocks[1]) + (block >= fused.first_blocks[2]);
  Projection projection = fused.parts[part];
  // Already so. Saying it here removes the code for experts, which would make RDNA3 spill.
  projection.groups = {projection.groups.rows, kGemvInputs, 1, 1};
  const int first = fused.first_blocks[part];
  const SegmentQueue queue(projection, block - first, fused.first_blocks[part + 1] - first);
  if (kVendor == Vendor::kNvidia) prefetch_segment<kIsMxfp4>(fused, projection, SegmentQueue(queue).pop());
  pdl_wait_and_trigger();
  multiply_segments<T, kIsMxfp4>(projection, queue, Fusion<T>{fused});
}

Projection describe(const StepProjectionParams& params, const StepProduct& product) {
  Projection projection{};
  projection.dtype = projection.out_dtype = params.dtype;
  projection.layout = layout_of(product.weights.format, false);
  projection.weights = product.weights;
  projection.x_stride = projection.size_k = product.weights.k;
  projection.size_n = product.weights.n * (params.gated ? 2 : 1);
  projection.bias = product.bias;
  projection.x = static_cast<const uint16_t*>(params.x);
  projection.rows_per_input = 1;
  projection.groups = {params.rows, kGemvInputs, 1, 1};
  projection.gated = params.gated;
  projection.out = product.out;
  return projection;
}

// Gives each part blocks in proportion to its tiles, in one wave if there is room for that.
void share_blocks(FusedProjection& fused, int count, int room) {
  const auto tiles = [&](int part) {
    return part < count ? ceil_div(fused.parts[part].size_n, kSliceRows) : 0;
  };
  room = greater(room, count);
  for (int share = ceil_div(tiles(0) + tiles(1) + tiles(2), room);; ++share) {
    for (int part = 0; part < 3; ++part)
      fused.first_blocks[part + 1] = fused.first_blocks[part] + ceil_div(tiles(part), share);
    if (fused.first_blocks[3] <= room) return;
  }
}

}  // namespace lanewise::linear_gpu

namespace lanewise {

Status step_projection(const StepProjectionParams& params, const gpu::Context& context) {
  using namespace linear_gpu;
  const Weights &first = params.products[0].weights, &up = params.products[1].weights;
  const GemvShape shape = gemv_shape(kVendor, first.k);
  const int count = params.gated ? 1 : params.count;
  FusedProjection fused{};
  for (int i = 0; i < count; ++i) fused.parts[i] = describe(params, params.products[i]);
  share_blocks(fused, count, context.device.sm_count * shape.blocks_per_sm);
  fused.norm = params.norm;
  fused.residual = params.residual;
  if (params.gated) {
    fused.up_gap = up.data - first.data - first.n * first.row_stride;
    fused.up_scale_gap = up.scales - first.scales - first.n * first.scale_row_stride;
  }
  fused.statistics = shape.shared_bytes;
  const int slices = params.norm.weight ? ceil_div(first.k, kSliceK) : 0;
  return with_element_type(params.dtype, [&](auto type) {
    using T = decltype(type);
    const auto run = is_mxfp4(fused.parts[0].layout) ? launch<fused_gemv<T, true>, FusedProjection>
                                                     : launch<fused_gemv<T, false>, FusedProjection>;
    return run(context, fused.first_blocks[3], shape.warps * kLanes,
               shape.shared_bytes + slices * kSliceInputs * sizeof(SliceStatistics), fused);
  });
}

}  // namespace lanewise
