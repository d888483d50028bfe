// The linear op on the GPU: sort rows by expert, multiply, then sum the splits and each token's rows.
#include "linear/gpu/formats.cuh"
#include "linear/gpu/pipeline.cuh"
#include "linear/gpu/reorder.cuh"
#include "linear/gpu/sort.cuh"

namespace lanewise::linear_gpu {

using namespace gpu;

constexpr int kCombineThreads = 128;

struct Parts {
  const float* data;  // [splits, rows, N]
  int splits, size_n;
};

// Sums split-K parts and weighted rows, in a fixed order. A thread takes kRun columns of one output.
template <int kRun>
__global__ void __launch_bounds__(kCombineThreads)
    combine_rows(Parts parts, Groups groups, Combination combination, DType dtype) {
  using Columns = gpu::AlignedArray<float, kRun>;
  const uint32_t blocks_across = ceil_div(parts.size_n, kRun * kCombineThreads);
  const int output = blockIdx.x / blocks_across;
  const int column = (blockIdx.x % blocks_across * kCombineThreads + threadIdx.x) * kRun;
  if (column >= parts.size_n) return;

  const int64_t start = int64_t{output} * parts.size_n + column;
  const Residual& residual = combination.residual;
  Columns sum{}, base{};
  // Every load of a batch is issued before any is used. A row with no expert was never written.
  constexpr int kBatch = 8;
  const int terms = combination.rows * parts.splits;
  for (int first = 0, row = output * combination.rows, split = 0; first < terms; first += kBatch) {
    const float* sources[kBatch];
    float weights[kBatch];
    bool kept[kBatch];
    LANEWISE_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      kept[i] = false;
      if (first + i >= terms) continue;
      sources[i] = parts.data + (int64_t{split} * groups.rows + row) * parts.size_n + column;
      weights[i] = combination.weights.data ? load_float(combination.weights, row) : 1.0f;
      kept[i] = !groups.ids.data || names_expert(groups.ids[row], groups.experts);
      if (++split == parts.splits) split = 0, ++row;
    }
    // The ids and weights were safe to read above: the projection passed its own PDL wait before it let this
    // kernel start.
    pdl_wait_and_trigger();
    LANEWISE_UNROLL
    for (int i = 0; i < kRun; ++i)
      base.values[i] = residual.data ? load_float({residual.data, dtype}, start + i) : 0.0f;
    Columns runs[kBatch] = {};
    LANEWISE_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      if (kept[i]) runs[i] = *reinterpret_cast<const Columns*>(sources[i]);
    }
    LANEWISE_UNROLL
    for (int i = 0; i < kBatch * kRun; ++i) {
      if (kept[i / kRun])
        sum.values[i % kRun] = fmaf(weights[i / kRun], runs[i / kRun].values[i % kRun], sum.values[i % kRun]);
    }
  }
  LANEWISE_UNROLL
  for (int i = 0; i < kRun; ++i) sum.values[i] = fmaf(sum.values[i], residual.scale, base.values[i]);
  store_floats(combination.out, dtype, start, sum.values);
}

// Zeroes the 16-bit rows that a projection leaves unwritten. A warp takes one.
__global__ void __launch_bounds__(kCombineThreads)
    clear_unrouted_rows(Groups groups, uint16_t* out, int size_n) {
  pdl_wait_and_trigger();
  const int64_t row = blockIdx.x * (kCombineThreads / kLanes) + warp_id();
  if (row >= groups.rows || names_expert(groups.ids[row], groups.experts)) return;
  for (int column = lane_id(); column < size_n; column += kLanes) out[row * size_n + column] = 0;
}

Projection Pipeline::describe(const Weights& weights, bool backward, Floats bias, Inputs inputs) const {
  Projection projection{};
  projection.dtype = dtype_;
  projection.orientation = orientation_of(weights, backward);
  projection.weights = weights;
  projection.size_k = backward ? weights.n : weights.k;
  projection.size_n = backward ? weights.k : weights.n;
  projection.bias = bias;
  projection.x = static_cast<const uint16_t*>(inputs.data);
  projection.x_stride = inputs.stride;
  projection.rows_per_input = inputs.rows_per_input;
  projection.splits = 1;
  return projection;
}

bool Pipeline::needs_input_order(const Projection& projection, const Launcher& launcher) {
  return launcher.tiles && projection.orientation == Orientation::kKMajor;
}

// Such a kernel finds each row of weights by its own address, so it can take them in any order.
void Pipeline::connect(Projection& gated, Projection& next) const {
  gated.writes_in_order = next.reads_in_order = gated.weights.format == next.weights.format &&
                                                needs_input_order(gated, launcher_for(gated)) &&
                                                needs_input_order(next, launcher_for(next));
}

Status Pipeline::project(const Projection& projection, void* out, DType out_dtype) {
  return launch(projection, launcher_for(projection), out, out_dtype);
}

Status Pipeline::project_and_combine(const Projection& projection, const Combination& combination) {
  return project_and_combine(projection, launcher_for(projection), combination);
}

Status Pipeline::project_and_combine(Projection projection, const Launcher& launcher,
                                     const Combination& combination) {
  const int size_n = projection.size_n;
  if (launcher.tiles) {
    projection.splits =
        choose_split_k(*launcher.tiles, launcher.max_groups, size_n, projection.size_k, context_.device);
  }
  const bool is_final = combination.rows == 1 && !combination.weights.data;
  projection.adds_own_splits = is_final && projection.splits > 1 && launcher.can_add_splits &&
                               launcher.max_groups == 1 && !groups_.ids.data;
  if (is_final && (projection.splits == 1 || projection.adds_own_splits)) {
    LANEWISE_TRY(launch(projection, launcher, combination.out, dtype_));
    if (!groups_.ids.data) return {};
    return gpu::launch<clear_unrouted_rows>(context_, ceil_div(groups_.rows, kCombineThreads / kLanes),
                                            kCombineThreads, 0, groups_,
                                            static_cast<uint16_t*>(combination.out), size_n);
  }
  float* sums = context_.scratch.allocate<float>(int64_t{projection.splits} * groups_.rows * size_n);
  LANEWISE_TRY(launch(projection, launcher, sums, DType::kF32));
  const int run = size_n % 4 == 0 ? 4 : 1;
  const auto combine = run == 4 ? gpu::launch<combine_rows<4>, Parts, Groups, Combination, DType>
                                : gpu::launch<combine_rows<1>, Parts, Groups, Combination, DType>;
  const int64_t blocks = int64_t{groups_.rows / combination.rows} * ceil_div(size_n, run * kCombineThreads);
  return combine(context_, blocks, kCombineThreads, 0, Parts{sums, projection.splits, size_n}, groups_,
                 combination, dtype_);
}

Launcher Pipeline::launcher_for(const Projection& projection) const {
  const WeightFormat format = projection.weights.format;
  const int experts = groups_.ids.data ? groups_.experts : 0;
  const Workload work{dtype_, format, projection.orientation, groups_.rows, experts, rows_per_token_};
  const Plan plan = choose(work, kVendor, context_.device);
  if (plan.kernel == Kernel::kGemv) return {plan.group_rows, plan.max_groups, std::nullopt, launch_gemv};
  Launch gemm = gemm_launch(projection, plan.kernel);
  if constexpr (kVendor == Vendor::kNvidia) {
    if (is_hopper(plan.kernel)) gemm = hopper_gemm_launch(projection, plan.kernel);
  }
  return {plan.group_rows, plan.max_groups, tile_shape(kVendor, plan.kernel, work), gemm,
          is_hopper(plan.kernel) && can_add_splits(format, projection.orientation)};
}

Status Pipeline::launch(Projection projection, const Launcher& launcher, void* out, DType out_dtype) {
  const bool keeps_groups = launcher.group_rows == groups_.capacity;
  if (!keeps_groups) LANEWISE_TRY(regroup(launcher));
  if (needs_input_order(projection, launcher) && !projection.reads_in_order) {
    const int inputs = groups_.rows / projection.rows_per_input;
    const Indices ids = projection.rows_per_input == 1 ? groups_.ids : Indices{};
    LANEWISE_TRY(with_format(projection.weights.format, [&](auto format) {
      using Order = typename decltype(format)::InputOrder;
      return reorder<Order>(projection.x, projection.x_stride, inputs, projection.size_k, context_, ids,
                            groups_.experts);
    }));
  }
  projection.groups = groups_;
  projection.follows_own_kernel = keeps_groups;
  projection.out = out;
  projection.out_dtype = out_dtype;
  return launcher.launch(projection, context_);
}

Status Pipeline::regroup(const Launcher& launcher) {
  groups_.capacity = launcher.group_rows;
  groups_.max_count = static_cast<int>(launcher.max_groups);
  if (!groups_.ids.data || launcher.group_rows == 1) return {};
  const SortedRows sorted =
      given_.count ? given_ : SortedRows::allocate(context_, groups_.rows, launcher.max_groups);
  groups_.sorted_count = sorted.count;
  groups_.sorted_rows = sorted.rows;
  groups_.sorted_groups = sorted.groups;
  if (given_.count) return {};
  const int threads = lesser(round_up(greater(groups_.rows, groups_.experts), kLanes), kMaxSortThreads);
  return gpu::launch<sort_rows>(context_, 1, threads, sort_shared_bytes(groups_.experts), groups_);
}

}  // namespace lanewise::linear_gpu

namespace lanewise {

bool prefers_slabs(const LinearParams& params, const gpu::Context& context) {
  using namespace linear_gpu;
  const Workload work{params.dtype,
                      params.weights.format,
                      orientation_of(params.weights, params.backward),
                      params.rows,
                      0,
                      1};
  return linear_gpu::prefers_slabs(work, int64_t{params.weights.n} * params.weights.k, kVendor,
                                   context.device);
}

Status linear(const LinearParams& params, const gpu::Context& context) {
  const int rows_per_token = greater(params.rows_per_input, params.rows_per_output);
  linear_gpu::Pipeline pipeline(context, params.dtype, params.rows, rows_per_token, params.ids,
                                params.weights.experts);
  return pipeline.project_and_combine(pipeline.describe(params.weights, params.backward, params.bias,
                                                        {params.x, params.x_stride, params.rows_per_input}),
                                      {params.rows_per_output, {}, params.out});
}

}  // namespace lanewise
