// The norm, the router's logits, its top-k and the sort by expert, in one launch.
//
// Each block finds four of one token's logits. The block that finishes last then has them all, and routes.
// A shared expert's logit comes after the others.
#include "arch/values.cuh"
#include "decoder/gpu/projections.cuh"
#include "moe/gpu/experts.cuh"
#include "select/order.h"

namespace lanewise {
namespace moe {

using namespace gpu;
using linear_gpu::Group;

constexpr int kBlockExperts = 4, kSums = kBlockExperts + 1;  // The last sum is of the squares of x.
constexpr int kMaxRouted = kMaxStepRows * kMaxRoutedTopK, kMaxRouterWarps = 16;
static_assert(kMaxRouted <= kMaxStepRows * kLanes, "the sort has a thread for each row");

// A logit's rank, with its expert in the low bits that 16-bit rounding left zero. No two of a token are
// equal.
struct Choice {
  static constexpr uint32_t kIndexBits = kMaxRoutedExperts - 1;

  LANEWISE_DEVICE static uint32_t of(float logit, int expert) {
    return (rank_of(logit) & ~kIndexBits) | (kIndexBits - expert);
  }
  LANEWISE_DEVICE static int expert(uint32_t choice) { return kIndexBits - (choice & kIndexBits); }
  LANEWISE_DEVICE static float logit(uint32_t choice) {
    return bit_cast<float>((choice >> 31 ? choice ^ 0x80000000u : ~choice) & ~kIndexBits);
  }
};

struct RouterShared {
  float warp_sums[kMaxRouterWarps][kSums];
  uint32_t chosen[kMaxRouted];  // [token, slot]
  int warp_groups[kMaxRouterWarps], arrivals;
};

struct RouterScratch {
  uint32_t* choices;      // [token, expert]
  float* shared_weights;  // [token]
  linear_gpu::SortedRows sorted;
};

template <class T>
class Router {
 public:
  LANEWISE_DEVICE Router(const RoutedExpertsParams& params, RouterScratch scratch)
      : params_(params),
        scratch_(scratch),
        shared_(*shared_at<RouterShared>(0)),
        tokens_(params.experts.tokens),
        top_k_(params.experts.top_k),
        experts_(params.router.n),
        hidden_(params.router.k),
        token_(blockIdx.x % tokens_),
        first_expert_(blockIdx.x / tokens_ * kBlockExperts) {}

  LANEWISE_DEVICE void run() {
    if (thread_id() < kBlockExperts) prefetch(weight_row(thread_id()), 2 * hidden_);
    if (thread_id() == kBlockExperts) prefetch(params_.norm.weight, 2 * hidden_);
    if (thread_id() == kBlockExperts + 1) prefetch(params_.router_norm, 2 * hidden_);
    if (thread_id() == 0 && params_.router_bias.data) prefetch(params_.router_bias.address(expert_of(0)));
    if (thread_id() == 0 && params_.expert_scales.data) prefetch(params_.expert_scales.address(expert_of(0)));
    pdl_wait_and_trigger();
    const int own = lane_id() % kBlockExperts;
    const float bias = params_.router_bias.data ? load_float(params_.router_bias, expert_of(own)) : 0.0f;
    sum_products();
    const float scale = rsqrtf(total(kBlockExperts) / hidden_ + params_.norm.epsilon);
    if (warp_id() == 0) {
      // Rounded as a projection's output is, so that logits tie where the model's own do.
      const int expert = first_expert_ + lane_id();
      const float product = total(own) * scale * params_.router_scale;
      const float logit = unpack<T>(pack<T>(product + (expert < experts_ ? bias : 0.0f), 0.0f)).x;
      if (lane_id() < kBlockExperts && is_shared(lane_id()))
        scratch_.shared_weights[token_] = fast_sigmoid(logit);
      if (lane_id() < kBlockExperts && expert < experts_)
        scratch_.choices[token_ * experts_ + expert] = Choice::of(logit, expert);
      sync_warp();
      if (lane_id() == 0) shared_.arrivals = arrive(params_.counter) + 1;
    } else if (first_expert_ == 0) {
      write_normalized(scale);
    }
    sync_block();
    if (shared_.arrivals != static_cast<int>(gridDim.x)) return;
    if (thread_id() == 0) *params_.counter = 0;
    if (warp_id() < tokens_) route(warp_id());
    if (tokens_ == 1) return;
    sync_block();
    sort();
  }

 private:
  LANEWISE_DEVICE int expert_of(int i) const { return lesser(first_expert_ + i, experts_ - 1); }
  LANEWISE_DEVICE bool is_shared(int i) const {
    return params_.shared.router && first_expert_ + i == experts_;
  }
  LANEWISE_DEVICE const void* weight_row(int i) const {
    return is_shared(i) ? params_.shared.router
                        : params_.router.data + expert_of(i) * params_.router.row_stride;
  }
  LANEWISE_DEVICE static F32x8 load(const void* data, int at) {
    return widened<T>(load_global<Vector16>(static_cast<const uint16_t*>(data) + at));
  }
  LANEWISE_DEVICE F32x8 input(int k) const { return load(params_.residual.data, token_ * hidden_ + k); }

  // The norm's scale is common to a token's sums, so it is applied after them.
  LANEWISE_DEVICE void sum_products() {
    float sums[kSums] = {};
    LANEWISE_NO_UNROLL
    for (int k = thread_id() * kVectorElements; k < hidden_; k += blockDim.x * kVectorElements) {
      const F32x8 x = input(k),
                  gained = scaled(x, 1.0f, load(params_.router_norm, k), params_.norm.weight_offset);
      sums[kBlockExperts] += sum_of_squares(x);
      LANEWISE_UNROLL
      for (int i = 0; i < kBlockExperts; ++i) sums[i] += dot(gained, load(weight_row(i), k));
    }
    LANEWISE_UNROLL
    for (float& sum : sums) sum = reduce_lanes(sum, Sum{});
    LANEWISE_UNROLL
    for (int i = 0; i < kSums; ++i) {
      if (lane_id() == 0) shared_.warp_sums[warp_id()][i] = sums[i];
    }
    sync_block();
  }

  LANEWISE_DEVICE float total(int i) const {
    float sum = 0.0f;
    LANEWISE_UNROLL
    for (uint32_t warp = 0; warp < kMaxRouterWarps; ++warp)
      sum += warp < blockDim.x / kLanes ? shared_.warp_sums[warp][i] : 0.0f;
    return sum;
  }

  // By every warp but the first, which is busy with the counter.
  LANEWISE_DEVICE void write_normalized(float scale) const {
    uint16_t* out = static_cast<uint16_t*>(params_.normalized) + token_ * hidden_;
    LANEWISE_NO_UNROLL
    for (int k = (thread_id() - kLanes) * kVectorElements; k < hidden_;
         k += (blockDim.x - kLanes) * kVectorElements)
      store_narrowed<T>(out + k,
                        scaled(input(k), scale, load(params_.norm.weight, k), params_.norm.weight_offset));
  }

  // Lane l holds experts l, l + 32 and so on, and ends with slot l.
  LANEWISE_DEVICE void route(int token) {
    constexpr int kOwn = kMaxRoutedExperts / kLanes;
    const volatile uint32_t* row = scratch_.choices + token * experts_ + lane_id();
    uint32_t choices[kOwn];
    LANEWISE_UNROLL
    for (int i = 0; i < kOwn; ++i) choices[i] = i * kLanes < experts_ - lane_id() ? row[i * kLanes] : 0;
    uint32_t own = 0, last = 0;
    LANEWISE_NO_UNROLL
    for (int slot = 0; slot < top_k_; ++slot) {
      // The subtraction wraps, which puts the choices below `last` above those already taken.
      uint32_t best[4] = {};
      LANEWISE_UNROLL
      for (int i = 0; i < kOwn; ++i) best[i % 4] = greater(best[i % 4], choices[i] - last);
      last += max_of_lanes(greater(greater(best[0], best[1]), greater(best[2], best[3])));
      if (slot == lane_id()) own = last;
    }
    const bool has_slot = lane_id() < top_k_, is_scaled = has_slot && params_.expert_scales.data;
    const float scale = is_scaled ? load_float(params_.expert_scales, Choice::expert(own)) : 1.0f;
    const float top = Choice::logit(shuffle(own, 0)),
                score = has_slot ? fast_exp(Choice::logit(own) - top) : 0.0f;
    float sum = params_.renormalize ? score : 0.0f;
    LANEWISE_NO_UNROLL
    for (int i = 0; !params_.renormalize && i < experts_ - lane_id(); i += kLanes)
      sum += fast_exp(Choice::logit(row[i]) - top);
    sum = reduce_lanes(sum, Sum{});
    if (!has_slot) return;
    const int at = token * top_k_ + lane_id();
    shared_.chosen[at] = own;
    params_.ids[at] = Choice::expert(own);
    params_.weights[at] = score * fast_reciprocal(sum) * scale;
  }

  // A thread takes a row. An expert has at most one row of each token, so its rows make one group.
  LANEWISE_DEVICE void sort() const {
    const int rows = tokens_ * top_k_, row = lesser(thread_id(), rows - 1);
    const int expert = Choice::expert(shared_.chosen[row]);
    int lower = 0, earlier = 0, same = 0;
#pragma unroll 4
    for (int other = 0; other < rows; ++other) {
      const int theirs = Choice::expert(shared_.chosen[other]);
      lower += theirs < expert;
      same += theirs == expert;
      earlier += theirs == expert && other < row;
    }
    const bool is_own = thread_id() < rows;
    const int starts = is_own && earlier == 0, index = sum_before(starts, shared_.warp_groups);
    if (is_own) scratch_.sorted.rows[lower + earlier] = row;
    if (starts) scratch_.sorted.groups[index] = {expert, lower, same};
    if (thread_id() == rows - 1) *scratch_.sorted.count = index + starts;
  }

  const RoutedExpertsParams& params_;
  RouterScratch scratch_;
  RouterShared& shared_;
  int tokens_, top_k_, experts_, hidden_, token_, first_expert_;
};

template <class T>
__global__ void __launch_bounds__(kMaxRouterWarps* kLanes)
    normalize_and_route(RoutedExpertsParams params, RouterScratch scratch) {
  Router<T>(params, scratch).run();
}

// The shared expert's gate and up overlap the router, and its down projection does the weighted sum.
Status run_with_shared(const RoutedExpertsParams& params, RouterScratch scratch, const Context& context) {
  const ExpertsParams& layer = params.experts;
  const SharedExpert& shared = params.shared;
  uint16_t* hidden = context.scratch.allocate<uint16_t>(int64_t{layer.tokens} * shared.down.k);
  float* rows = context.scratch.allocate<float>(int64_t{layer.tokens} * layer.top_k * layer.down.n);
  LANEWISE_TRY(overlapped_projection(shared_gate_up(params, hidden), {}, context));
  LANEWISE_TRY(run_experts_apart(layer, scratch.sorted, rows, context));
  StepProjectionParams down = shared_projection(params, hidden, shared.down, layer.out);
  down.residual = params.residual;
  return overlapped_projection(down, {rows, params.weights, scratch.shared_weights, layer.top_k}, context);
}

}  // namespace moe

Status routed_experts(const RoutedExpertsParams& params, const gpu::Context& context) {
  using namespace moe;
  const ExpertsParams& layer = params.experts;
  const int blocks =
                layer.tokens * ceil_div(params.router.n + (params.shared.router != nullptr), kBlockExperts),
            rows = layer.tokens * layer.top_k;
  const RouterScratch scratch{
      context.scratch.allocate<uint32_t>(layer.tokens * params.router.n),
      context.scratch.allocate<float>(layer.tokens),
      layer.tokens > 1 ? linear_gpu::SortedRows::allocate(context, rows, rows) : linear_gpu::SortedRows{}};
  const int threads = clamped(round_up(params.router.k / kVectorElements, kLanes), kMaxStepRows * kLanes,
                              kMaxRouterWarps * kLanes);
  LANEWISE_TRY(with_element_type(layer.dtype, [&](auto type) {
    return launch<normalize_and_route<decltype(type)>>(context, blocks, threads, sizeof(RouterShared), params,
                                                       scratch);
  }));
  if (params.shared.router) return run_with_shared(params, scratch, context);
  return run_experts(layer, params.adds_residual ? params.residual : Residual{}, scratch.sorted, context);
}

}  // namespace lanewise
