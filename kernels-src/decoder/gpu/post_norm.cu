// The norms after a block of a layer, and its residual, in one launch. A block takes a row, and a thread one
// vector of it, so that every load starts at once.
#include "arch/values.cuh"
#include "decoder/params.h"

namespace lanewise {
namespace decoder {

using namespace gpu;

constexpr int kMaxPostNormWarps = kMaxPostNormWidth / kVectorElements / kLanes;
constexpr int kPostNormSums = 3;  // Of x, of y, and of the two together.

template <class T>
__global__ void __launch_bounds__(kMaxPostNormWarps* kLanes) normalize_and_add(PostNormParams params) {
  const int channel = thread_id() * kVectorElements, row = blockIdx.x * params.width;
  const bool is_inside = channel < params.width;
  const auto load = [&](const void* data, int start) {
    const uint16_t* own = static_cast<const uint16_t*>(data) + start + channel;
    return widened<T>(data && is_inside ? load_global<Vector16>(own) : Vector16{});
  };
  const auto fetch = [&](const void* weight) {
    if (weight && is_inside) prefetch(static_cast<const uint16_t*>(weight) + channel);
  };
  fetch(params.weight);
  fetch(params.x_weight);
  fetch(params.y_weight);
  if (params.scale.data && thread_id() == 0) prefetch(params.scale.data);
  pdl_wait_and_trigger();

  F32x8 x = load(params.x, row), residual = load(params.residual, row);
  const F32x8 y = load(params.y, row), weight = load(params.weight, 0);
  const F32x8 x_weight = load(params.x_weight, 0), y_weight = load(params.y_weight, 0);
  const float scale = params.scale.data ? load_float(params.scale, 0) : 1.0f;

  const auto warp_sums = [](int sum) { return shared_at<float>(0) + sum * kMaxPostNormWarps; };
  const auto post = [&](int sum, const F32x8& values) {
    const float squares = reduce_lanes(sum_of_squares(values), Sum{});
    if (lane_id() == 0) warp_sums(sum)[warp_id()] = squares;
  };
  const auto normalized = [&](int sum, const F32x8& values, const F32x8& weights) {
    const bool has_warp = lane_id() < static_cast<int>(blockDim.x / kLanes);
    const float squares = reduce_lanes(has_warp ? warp_sums(sum)[lane_id()] : 0.0f, Sum{});
    return scaled(values, rsqrtf(squares / params.width + params.epsilon), weights, 0.0f);
  };
  if (params.y) {
    post(0, x);
    post(1, y);
    sync_block();
    x = normalized(0, x, x_weight);
    add_scaled(x, 1.0f, normalized(1, y, y_weight));
  }
  post(2, x);
  sync_block();
  add_scaled(residual, 1.0f, normalized(2, x, weight));
  if (!is_inside) return;
  store_global(static_cast<uint16_t*>(params.out) + row + channel,
               narrowed<T>(residual, [&](float value) { return value * scale; }));
}

}  // namespace decoder

Status post_norm(const PostNormParams& params, const gpu::Context& context) {
  using namespace decoder;
  return with_element_type(params.dtype, [&](auto type) {
    return launch<normalize_and_add<decltype(type)>>(
        context, params.rows, round_up(params.width / kVectorElements, kLanes),
        kPostNormSums * kMaxPostNormWarps * sizeof(float), params);
  });
}

}  // namespace lanewise
