// The GEMV kernel with no fusion, for the matmul and the experts.
#include "linear/gpu/formats.cuh"
#include "linear/gpu/gemv.cuh"

namespace lanewise::linear_gpu {

template <class T, class Format>
__global__ void __launch_bounds__(kResidentWarps* kLanes) linear_gemv(Projection projection) {
  if (!projection.follows_own_kernel) {
    if (kIsPacked<Format> && kVendor == Vendor::kNvidia && !projection.groups.ids.data) {
      ReaderOf<T, Format>::prefetch_first(projection, SegmentQueue(projection).pop(), warp_id() * kSliceK);
    }
    pdl_wait_and_trigger();
  }
  multiply_segments<T, Format>(projection, SegmentQueue(projection), Unfused{});
  // Even an idle block must wait. If this grid ended early, the next could overtake the previous kernel.
  pdl_wait_and_trigger();
}

Status launch_gemv(const Projection& projection, const Context& context) {
  const GemvShape shape = gemv_shape(kVendor, projection.size_k);
  const int64_t tiles = int64_t{projection.groups.max_count} * ceil_div(projection.size_n, kSliceRows);
  if (tiles > INT32_MAX) return {"the call has more tiles than the GEMV kernel can count"};
  const int64_t blocks = lesser<int64_t>(tiles, context.device.sm_count * shape.blocks_per_sm);
  return with_element_type(projection.dtype, [&](auto type) {
    return with_gemv_format(projection.weights, [&](auto format) {
      return launch<linear_gemv<decltype(type), decltype(format)>>(context, blocks, shape.warps * kLanes,
                                                                   shape.shared_bytes, projection);
    });
  });
}

}  // namespace lanewise::linear_gpu
