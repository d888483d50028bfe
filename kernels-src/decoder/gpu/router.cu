// The norm, the router's logits, its top-k and the sort by expert, in one launch.
//
// Each block finds the logits of four experts. The block that finishes last then has them all, and routes.
#include "arch/values.cuh"
#include "decoder/params.h"
#include "moe/gpu/experts.cuh"
#include "select/order.h"

namespace lanewise {
namespace moe {

using namespace gpu;
using linear_gpu::Group;

constexpr int kBlockExperts = 4, kSums = kBlockExperts + 1;  // The last sum is of the squares of x.
constexpr int kMaxRouted = kMaxStepRows * kMaxRoutedTopK, kMaxRouterWarps = 16;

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
  float warp_sums[kMaxRouterWarps][kMaxStepRows * kSums], sums[kMaxStepRows * kSums];
  uint32_t chosen[kMaxRouted];  // [token, slot]
  int warp_groups[kMaxRouterWarps], ticket;
  alignas(kVectorBytes) uint32_t choices[kMaxStepRows * kMaxRoutedExperts];
};

struct RouterScratch {
  uint32_t* choices;  // [token, pitch]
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
        pitch_(round_up(experts_, kBlockExperts)) {}

  LANEWISE_DEVICE void run() {
    if (thread_id() < kBlockExperts) prefetch(weight_row(thread_id()), 2 * hidden_);
    if (thread_id() == kBlockExperts) prefetch(params_.norm.weight, 2 * hidden_);
    if (thread_id() == 0 && params_.router_bias.data) prefetch(params_.router_bias.address(expert_of(0)));
    pdl_wait_and_trigger();
    sum_products();
    if (thread_id() < tokens_ * kBlockExperts) {
      write_choice(thread_id() / kBlockExperts, thread_id() % kBlockExperts);
      fence_device();
    }
    sync_block();
    if (thread_id() == 0) shared_.ticket = atomicAdd(params_.counter, 1);
    for (int token = blockIdx.x; token < tokens_; token += gridDim.x) write_normalized(token);
    sync_block();
    if (shared_.ticket + 1 != static_cast<int>(gridDim.x)) return;
    fence_device();
    choose();
    if (thread_id() == 0) *params_.counter = 0;
    if (thread_id() < tokens_ * top_k_) write_slot(thread_id());
    if (tokens_ > 1) sort();
  }

 private:
  LANEWISE_DEVICE int expert_of(int i) const {
    return lesser<int>(blockIdx.x * kBlockExperts + i, experts_ - 1);
  }
  LANEWISE_DEVICE const uint8_t* weight_row(int i) const {
    return params_.router.data + expert_of(i) * params_.router.row_stride;
  }
  LANEWISE_DEVICE static Vector16 load(const void* data, int at) {
    return load_global<Vector16>(static_cast<const uint16_t*>(data) + at);
  }
  LANEWISE_DEVICE float norm_scale(int token) const {
    return rsqrtf(shared_.sums[token * kSums + kBlockExperts] / hidden_ + params_.norm.epsilon);
  }

  // The norm's scale is common to a token's sums, so it is applied after them.
  LANEWISE_DEVICE void sum_products() {
    float sums[kMaxStepRows][kSums] = {};
    for (int k = thread_id() * kVectorElements; k < hidden_; k += blockDim.x * kVectorElements) {
      Vector16 inputs[kMaxStepRows];
      LANEWISE_UNROLL
      for (int token = 0; token < kMaxStepRows; ++token)
        inputs[token] = token < tokens_ ? load(params_.residual.data, token * hidden_ + k) : Vector16{};
      const F32x8 gains = widened<T>(load(params_.norm.weight, k));
      F32x8 weights[kBlockExperts];
      LANEWISE_UNROLL
      for (int i = 0; i < kBlockExperts; ++i)
        weights[i] = scaled(widened<T>(load(weight_row(i), k)), 1.0f, gains, params_.norm.weight_offset);
      LANEWISE_UNROLL
      for (int token = 0; token < kMaxStepRows; ++token) {
        if (token >= tokens_) continue;
        const F32x8 x = widened<T>(inputs[token]);
        sums[token][kBlockExperts] += sum_of_squares(x);
        LANEWISE_UNROLL
        for (int i = 0; i < kBlockExperts; ++i) sums[token][i] += dot(x, weights[i]);
      }
    }
    LANEWISE_UNROLL
    for (int token = 0; token < kMaxStepRows; ++token) {
      if (token >= tokens_) continue;
      LANEWISE_UNROLL
      for (float& sum : sums[token]) sum = reduce_lanes(sum, Sum{});
      LANEWISE_UNROLL
      for (int i = 0; i < kSums; ++i) {
        if (lane_id() == 0) shared_.warp_sums[warp_id()][token * kSums + i] = sums[token][i];
      }
    }
    sync_block();
    if (thread_id() < tokens_ * kSums) {
      float total = 0.0f;
#pragma unroll 4
      for (uint32_t warp = 0; warp < blockDim.x / kLanes; ++warp)
        total += shared_.warp_sums[warp][thread_id()];
      shared_.sums[thread_id()] = total;
    }
    sync_block();
  }

  // Logits are rounded as a projection's output is, so that they tie where the model's own do.
  LANEWISE_DEVICE void write_choice(int token, int i) const {
    const int expert = blockIdx.x * kBlockExperts + i;
    const float bias = params_.router_bias.data ? load_float(params_.router_bias, expert_of(i)) : 0.0f;
    const float logit =
        unpack<T>(pack<T>(shared_.sums[token * kSums + i] * norm_scale(token) + bias, 0.0f)).x;
    scratch_.choices[token * pitch_ + expert] = expert < experts_ ? Choice::of(logit, expert) : 0;
  }

  LANEWISE_DEVICE void write_normalized(int token) const {
    uint16_t* out = static_cast<uint16_t*>(params_.normalized) + token * hidden_;
    for (int k = thread_id() * kVectorElements; k < hidden_; k += blockDim.x * kVectorElements) {
      store_narrowed<T>(
          out + k, scaled(widened<T>(load(params_.residual.data, token * hidden_ + k)), norm_scale(token),
                          widened<T>(load(params_.norm.weight, k)), params_.norm.weight_offset));
    }
  }

  // An expert's slot is the number of better ones, which needs no round for each of the top k.
  LANEWISE_DEVICE void choose() {
    const int count = tokens_ * pitch_;
#pragma unroll 4
    for (int i = thread_id(); i < count; i += blockDim.x)
      shared_.choices[i] = *static_cast<volatile uint32_t*>(scratch_.choices + i);
    sync_block();
    for (int i = thread_id(); i < count; i += blockDim.x) {
      const uint32_t token = static_cast<uint32_t>(i) / pitch_, own = shared_.choices[i];
      const Vector16* others = reinterpret_cast<const Vector16*>(shared_.choices + token * pitch_);
      int slot = 0;
#pragma unroll 8
      for (int j = 0; j < pitch_ / 4; ++j) {
        const Vector16 four = others[j];
        slot += (four.word[0] > own) + (four.word[1] > own) + (four.word[2] > own) + (four.word[3] > own);
      }
      if (slot < top_k_) shared_.chosen[token * top_k_ + slot] = own;
    }
    sync_block();
  }

  LANEWISE_DEVICE void write_slot(uint32_t row) const {
    const uint32_t token = row / top_k_, own = shared_.chosen[row];
    const uint32_t* chosen = shared_.chosen + token * top_k_;
    const uint32_t* terms = params_.renormalize ? chosen : shared_.choices + token * pitch_;
    const float top = Choice::logit(chosen[0]);
    float sum = 0.0f;
#pragma unroll 4
    for (int i = 0; i < (params_.renormalize ? top_k_ : experts_); ++i)
      sum += fast_exp(Choice::logit(terms[i]) - top);
    params_.ids[row] = Choice::expert(own);
    params_.weights[row] = fast_exp(Choice::logit(own) - top) / sum;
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
  int tokens_, top_k_, experts_, hidden_, pitch_;
};

template <class T>
__global__ void __launch_bounds__(kMaxRouterWarps* kLanes)
    normalize_and_route(RoutedExpertsParams params, RouterScratch scratch) {
  Router<T>(params, scratch).run();
}

}  // namespace moe

Status routed_experts(const RoutedExpertsParams& params, const gpu::Context& context) {
  using namespace moe;
  const ExpertsParams& layer = params.experts;
  const int blocks = ceil_div(params.router.n, kBlockExperts), rows = layer.tokens * layer.top_k;
  const RouterScratch scratch{context.scratch.allocate<uint32_t>(layer.tokens * blocks * kBlockExperts),
                              linear_gpu::SortedRows::allocate(context, rows, rows)};
  const int threads =
      clamped(round_up(params.router.k / kVectorElements, kLanes), kMaxRouted, kMaxRouterWarps * kLanes);
  LANEWISE_TRY(with_element_type(layer.dtype, [&](auto type) {
    return launch<normalize_and_route<decltype(type)>>(context, blocks, threads, sizeof(RouterShared), params,
                                                       scratch);
  }));
  return run_experts(layer, params.residual, layer.tokens > 1 ? scratch.sorted : linear_gpu::SortedRows{},
                     context);
}

}  // namespace lanewise
