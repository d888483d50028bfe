// The GEMV kernel with no fusion, for the matmul and the experts.
#include "linear/gpu/gemv.cuh"

namespace lanewise::linear_gpu {

template <class T, bool kIsMxfp4>
__global__ void __launch_bounds__(kResidentWarps* kLanes) linear_gemv(Projection projection) {
  if (!projection.follows_own_kernel) {
    if (kIsMxfp4 && kVendor == Vendor::kNvidia && !projection.groups.ids.data) {
      prefetch_slices<kIsMxfp4>(projection, SegmentQueue(projection).pop(), warp_id() * kSliceK);
    }
    pdl_wait_and_trigger();
  }
  multiply_segments<T, kIsMxfp4>(projection, SegmentQueue(projection), Unfused{});
  // Even an idle block must wait. If this grid ended early, the next could overtake the previous kernel.
  pdl_wait_and_trigger();
}

Status launch_gemv(const Projection& projection, const Context& context) {
  const GemvShape shape = gemv_shape(kVendor, projection.size_k);
  const int64_t tiles = int64_t{projection.groups.max_count} * ceil_div(projection.size_n, kSliceRows);
  if (tiles > INT32_MAX) return {"the call has more tiles than the GEMV kernel can count"};
  const int64_t blocks = lesser<int64_t>(tiles, context.device.sm_count * shape.blocks_per_sm);
  return with_element_type(projection.dtype, [&](auto type) {
    using T = decltype(type);
    const auto run = is_mxfp4(projection.layout) ? launch<linear_gemv<T, true>, Projection>
                                                 : launch<linear_gemv<T, false>, Projection>;
    return run(context, blocks, shape.warps * kLanes, shape.shared_bytes, projection);
  });
}

}  // namespace lanewise::linear_gpu
