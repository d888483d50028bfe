// The GEMV kernel with no fusion, for the matmul and the experts.
#include "linear/gpu/gemv.cuh"

namespace lanewise::linear_gpu {

// Prefetches a warp's first MXFP4 slices into L2.
LANEWISE_DEVICE void prefetch_slices(const Projection& projection, Segment segment, int first_k) {
  constexpr int kSlices = 2;
  if (first_k >= projection.size_k) return;
  const int rows = lesser(rows_of(projection, segment), kSlices * kSliceRows);
  for (int row = lane_id(); row < rows; row += kLanes) {
    const RowCursor cursor(projection, segment, row, first_k / mxfp4::kBlockSize);
    prefetch(cursor.data);
    if (warp_id() % 4 == 0) prefetch(cursor.scales);
  }
}

template <class T, bool kIsMxfp4>
__global__ void __launch_bounds__(kResidentWarps* kLanes) linear_gemv(Projection projection) {
  if (!projection.follows_own_kernel) {
    if (kIsMxfp4 && kVendor == Vendor::kNvidia && !projection.groups.ids.data) {
      prefetch_slices(projection, SegmentQueue(projection).pop(), warp_id() * kSliceK);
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
