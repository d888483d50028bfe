// The GEMV kernel with a prologue and an epilogue: an RMS norm or a gate before it, and an activation or
// a residual after. One launch takes up to four matrices, and each block works on one of them.
//
// A true norm would need a pass over x and a barrier before any multiply. Instead the prologue applies only
// the norm's weight, and the epilogue divides the sums by the row's RMS. To stay in range, f16 inputs are
// first divided by the RMS of their own 256 of K.
#include "arch/values.cuh"
#include "decoder/gpu/projections.cuh"
#include "linear/gpu/formats.cuh"
#include "linear/gpu/gemv.cuh"

namespace lanewise::linear_gpu {

struct FusedProjection {
  // What differs between the matrices.
  struct Part {
    Weights weights;  // Only planar ones may differ in more than their addresses.
    Floats bias;
    void* out;
    int size_n, first_block, blocks;
  };

  Projection common;
  Part parts[kMaxStepProducts];
  Norm norm;
  InputGate gate;
  Residual residual;
  RoutedRows routed;
  bool is_overlapped;
  int64_t up_gap, up_scale_gap;  // From where a fused gate and up would have its up, to where it is.
  uint32_t statistics;           // The offset of Statistics in shared memory.
};

// By input, and then by slice of K.
struct Statistics {
  static constexpr int kSlices = kMaxNormalizedWidth / kSliceK;

  float squares[kSliceInputs][kSlices + 4];  // Padded against bank conflicts.
  float rms[kSliceInputs][kSlices + 1];
};

template <class T>
class SlicePrologue {
 public:
  LANEWISE_DEVICE SlicePrologue(const FusedProjection& fused, int first_k)
      : fused_(fused), first_k_(first_k) {
    const int k = first_k + lane_id() * kVectorElements;
    const uint16_t* weight = static_cast<const uint16_t*>(fused.norm.weight);
    weights_ = weight && k < fused.common.size_k ? load_global<Vector16>(weight + k) : Vector16{};
  }

  LANEWISE_DEVICE bool is_on() const { return fused_.norm.weight || fused_.gate.data; }

  LANEWISE_DEVICE void operator()(Vector16& vector, int input) const {
    fused_.gate.data ? gate(vector, input) : normalize(vector, input);
  }

 private:
  LANEWISE_DEVICE void gate(Vector16& vector, int input) const {
    const int size_k = fused_.common.size_k,
              k = lesser(first_k_ + lane_id() * kVectorElements, size_k - kVectorElements);
    const Vector16 gates = load_global<Vector16>(static_cast<const uint16_t*>(fused_.gate.data) +
                                                 fused_.gate.index(input * size_k + k));
    LANEWISE_UNROLL
    for (int i = 0; i < 4; ++i) {
      const float2 x = unpack<T>(vector.word[i]), logits = unpack<T>(gates.word[i]);
      vector.word[i] = pack<T>(x.x * fast_sigmoid(logits.x), x.y * fast_sigmoid(logits.y));
    }
  }

  LANEWISE_DEVICE void normalize(Vector16& vector, int input) const {
    const F32x8 x = widened<T>(vector);
    const float squares = reduce_lanes(sum_of_squares(x), Sum{});
    const float mean = squares / kSliceK + greater(fused_.norm.epsilon, 1e-30f),
                scale = kIsBF16<T> ? 1.0f : rsqrtf(mean);
    // The epilogue reads four slices at a time, so the last slice also clears the three after it.
    Statistics& statistics = *shared_at<Statistics>(fused_.statistics);
    const int slice = first_k_ / kSliceK;
    if (lane_id() < (first_k_ + kSliceK < fused_.common.size_k ? 1 : 4))
      statistics.squares[input][slice + lane_id()] = lane_id() == 0 ? squares : 0.0f;
    if (!kIsBF16<T> && lane_id() == 0) statistics.rms[input][slice] = mean * scale;
    vector = narrowed<T>(scaled(x, scale, widened<T>(weights_), fused_.norm.weight_offset));
  }

  const FusedProjection& fused_;
  int first_k_;
  Vector16 weights_;
};

// The hooks of gemv.cuh.
template <class T>
struct Fusion {
  const FusedProjection& fused;
  const FusedProjection::Part& part;

  // A dense slice and the prologue do not fit NVIDIA's registers together.
  template <class Format>
  LANEWISE_DEVICE WeightsStart weights_start(const Projection&) const {
    return kIsPacked<Format> || kVendor == Vendor::kRdna3 ? WeightsStart::kBesideInputs
                                                          : WeightsStart::kAfterPrologue;
  }

  LANEWISE_DEVICE void await_inputs() const {
    if (!fused.is_overlapped) pdl_wait();
    pdl_trigger();
  }

  template <class Reader>
  LANEWISE_DEVICE void aim(Reader& reader) const {
    reader.shift_odd_rows(fused.up_gap, fused.up_scale_gap);
  }

  LANEWISE_DEVICE SlicePrologue<T> prologue(int first_k) const { return {fused, first_k}; }

  LANEWISE_DEVICE const Statistics& statistics() const { return *shared_at<Statistics>(fused.statistics); }

  LANEWISE_DEVICE float factor(int slice, int input) const {
    return !kIsBF16<T> && fused.norm.weight ? statistics().rms[input][slice] : 1.0f;
  }

  class Finisher {
   public:
    // Loads first, so that the sum over warps hides the latency.
    LANEWISE_DEVICE Finisher(const Fusion& fusion, const Projection& projection, int, int pair, int row)
        : fusion_(fusion), projection_(projection), pair_(pair), row_(row) {
      if (fusion.fused.is_overlapped) pdl_wait();
      LANEWISE_UNROLL
      for (int side = 0; side < 2; ++side) {
        const int column = lesser(2 * pair + side, projection.size_n - 1);
        const void* residual = fusion.fused.residual.data;
        biases_[side] = fusion.part.bias.data ? load_float(fusion.part.bias, column) : 0.0f;
        residuals_[side] = residual ? load_float({residual, kDType}, row * projection.size_n + column) : 0.0f;
      }
      if (fusion.fused.routed.rows) add_routed_rows();
    }

    LANEWISE_DEVICE void operator()(float2 total) const {
      const int size_n = projection_.size_n;
      if (2 * pair_ >= size_n) return;
      const float scale = row_scale(), sums[2] = {total.x * scale + biases_[0], total.y * scale + biases_[1]};
      if (projection_.gated)
        return store_float(fusion_.part.out, kDType, row_ * (size_n / 2) + pair_,
                           projection_.activation(sums[0], sums[1]));
      LANEWISE_UNROLL
      for (int side = 0; side < 2; ++side) {
        if (2 * pair_ + side >= size_n) continue;
        store_float(fusion_.part.out, kDType, row_ * size_n + 2 * pair_ + side,
                    fmaf(sums[side], factor_, residuals_[side]));
      }
    }

   private:
    static constexpr DType kDType = kIsBF16<T> ? DType::kBF16 : DType::kF16;

    // The routed experts join the residual, and the product is the shared expert's. N is even.
    LANEWISE_DEVICE void add_routed_rows() {
      constexpr int kBatch = 8;  // Loads in flight.
      const RoutedRows& routed = fusion_.fused.routed;
      const int pairs = projection_.size_n / 2;
      const float2* rows = reinterpret_cast<const float2*>(routed.rows) + lesser(pair_, pairs - 1);
      const float shared_weight = routed.shared_weights[row_];
      float2 sum = make_float2(0.0f, 0.0f);
      LANEWISE_NO_UNROLL
      for (int first = 0; first < routed.top_k; first += kBatch) {
        float2 terms[kBatch];
        float weights[kBatch];
        LANEWISE_UNROLL
        for (int i = 0; i < kBatch; ++i) {
          const int slot = row_ * routed.top_k + lesser(first + i, routed.top_k - 1);
          terms[i] = rows[slot * pairs];
          weights[i] = routed.weights[slot];
        }
        LANEWISE_UNROLL
        for (int i = 0; i < kBatch; ++i) {
          if (first + i < routed.top_k)
            sum = make_float2(fmaf(weights[i], terms[i].x, sum.x), fmaf(weights[i], terms[i].y, sum.y));
        }
      }
      residuals_[0] = fmaf(sum.x, factor_, residuals_[0]);
      residuals_[1] = fmaf(sum.y, factor_, residuals_[1]);
      factor_ *= shared_weight;
    }

    LANEWISE_DEVICE float row_scale() const {
      const Norm& norm = fusion_.fused.norm;
      if (!norm.weight) return 1.0f;
      float squares = 0.0f;
      LANEWISE_NO_UNROLL
      for (int slice = 0; slice * kSliceK < projection_.size_k; slice += 4) {
        const auto four =
            *reinterpret_cast<const AlignedArray<float, 4>*>(fusion_.statistics().squares[row_] + slice);
        squares += (four.values[0] + four.values[1]) + (four.values[2] + four.values[3]);
      }
      return rsqrtf(squares * fast_reciprocal(projection_.size_k) + norm.epsilon);
    }

    const Fusion& fusion_;
    const Projection& projection_;
    int pair_, row_;
    float biases_[2], residuals_[2];
    float factor_ = fusion_.fused.residual.scale;
  };
};

template <class T, class Format>
LANEWISE_DEVICE void project_part(const FusedProjection& fused, const FusedProjection::Part& part) {
  Projection projection = fused.common;
  if constexpr (kIsPlanar<Format>) projection.weights = part.weights;
  projection.weights.data = part.weights.data;
  projection.weights.scales = part.weights.scales;
  projection.size_n = part.size_n;
  // These are set here, so that the compiler drops the code for experts.
  projection.groups = {projection.groups.rows, kGemvInputs, 1, 1};
  projection.rows_per_input = 1;
  projection.bias = {};
  projection.activation.interleaved = false;

  const SegmentQueue queue(projection, blockIdx.x - part.first_block, part.blocks);
  if (kVendor == Vendor::kNvidia) {
    const Segment first = SegmentQueue(queue).pop();
    const int k = warp_id() * kSliceK;
    ReaderOf<T, Format>::prefetch_first(projection, first, k, fused.up_gap, fused.up_scale_gap);
    if (part.bias.data && thread_id() < first.tiles)
      prefetch(part.bias.address((first.first_tile + thread_id()) * kSliceRows));
    if (const int own = k + lane_id() * kVectorElements; fused.norm.weight && own < projection.size_k)
      prefetch(static_cast<const uint16_t*>(fused.norm.weight) + own);
  }
  multiply_segments<T, Format>(projection, queue, Fusion<T>{fused, part});
}

// Not a lambda, since clang would leave one this large as a real call.
template <class T>
struct PlanarPart {
  const FusedProjection& fused;
  const FusedProjection::Part& part;

  template <class Codes>
  LANEWISE_DEVICE void operator()(Codes) const {
    project_part<T, Planar<Codes>>(fused, part);
  }
};

template <class T, class Format>
__global__ void __launch_bounds__(kResidentWarps* kLanes)
    fused_gemv(LANEWISE_IN_PLACE FusedProjection fused) {
  const int block = blockIdx.x;
  int index = 0;
  LANEWISE_UNROLL
  for (int i = 1; i < kMaxStepProducts; ++i) index += block >= fused.parts[i].first_block;
  const auto& part = fused.parts[index];
  if constexpr (kIsPlanar<Format>) {
    // One kernel for all kinds of codes, since GGUF files mix them among Q, K and V.
    planar::with_codes(part.weights.planar.format, PlanarPart<T>{fused, part});
  } else {
    project_part<T, Format>(fused, part);
  }
}

bool share_a_kernel(const Weights& a, const Weights& b) {
  const bool has_same_strides = a.row_stride == b.row_stride && a.scale_row_stride == b.scale_row_stride;
  return a.format == b.format && (a.format == WeightFormat::kPlanar || has_same_strides);
}

// Gives each part blocks in proportion to its tiles, in one wave if there is room for that. Returns them all.
int share_blocks(FusedProjection::Part (&parts)[kMaxStepProducts], int room) {
  const auto tiles = [&](int i) { return ceil_div(parts[i].size_n, kSliceRows); };
  room = greater(room, kMaxStepProducts);
  int all_tiles = 0;
  for (int i = 0; i < kMaxStepProducts; ++i) all_tiles += tiles(i);
  for (int share = ceil_div(all_tiles, room);; ++share) {
    int total = 0;
    for (int i = 0; i < kMaxStepProducts; ++i) {
      parts[i].first_block = total;
      total += parts[i].blocks = ceil_div(tiles(i), share);
    }
    if (total <= room) return total;
  }
}

FusedProjection describe(const StepProjectionParams& params) {
  const Weights &first = params.products[0].weights, &up = params.products[1].weights;
  FusedProjection fused{};
  Projection& common = fused.common;
  common.weights = first;
  common.x_stride = common.size_k = first.k;
  common.x = static_cast<const uint16_t*>(params.x);
  common.groups.rows = params.rows;
  common.gated = params.gated;
  common.activation = params.activation;
  for (int i = 0; i < (params.gated ? 1 : params.count); ++i) {
    const auto& [weights, bias, out] = params.products[i];
    fused.parts[i] = {weights, bias, out, weights.n * (params.gated ? 2 : 1), 0, 0};
  }
  fused.norm = params.norm;
  fused.gate = params.gate;
  fused.residual = params.residual;
  if (params.gated) {
    fused.up_gap = up.data - first.data - first.n * first.row_stride;
    fused.up_scale_gap = up.scales - first.scales - first.n * first.scale_row_stride;
  }
  return fused;
}

Status launch_fused(const StepProjectionParams& params, bool is_overlapped, const RoutedRows& routed,
                    const Context& context) {
  for (int i = 1; i < params.count; ++i) {
    if (share_a_kernel(params.products[0].weights, params.products[i].weights)) continue;
    StepProjectionParams first = params, rest = params;
    first.count = i;
    rest.count = params.count - i;
    for (int j = 0; j < rest.count; ++j) rest.products[j] = params.products[i + j];
    LANEWISE_TRY(launch_fused(first, is_overlapped, routed, context));
    return launch_fused(rest, /*is_overlapped=*/true, routed, context);
  }
  FusedProjection fused = describe(params);
  fused.routed = routed;
  fused.is_overlapped = is_overlapped;
  const GemvShape shape = gemv_shape(kVendor, fused.common.size_k);
  const int blocks = share_blocks(fused.parts, context.device.sm_count * shape.blocks_per_sm);
  fused.statistics = shape.shared_bytes;
  const int shared_bytes = shape.shared_bytes + (params.norm.weight ? sizeof(Statistics) : 0);
  return with_element_type(params.dtype, [&](auto type) {
    return with_format(fused.common.weights.format, [&](auto format) {
      return launch<fused_gemv<decltype(type), decltype(format)>>(context, blocks, shape.warps * kLanes,
                                                                  shared_bytes, fused);
    });
  });
}

}  // namespace lanewise::linear_gpu

namespace lanewise {

Status step_projection(const StepProjectionParams& params, const gpu::Context& context) {
  return linear_gpu::launch_fused(params, /*is_overlapped=*/false, {}, context);
}

Status overlapped_projection(const StepProjectionParams& params, const RoutedRows& routed,
                             const gpu::Context& context) {
  return linear_gpu::launch_fused(params, /*is_overlapped=*/true, routed, context);
}

}  // namespace lanewise
