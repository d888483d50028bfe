// Conversions to and from the planar formats, on the GPU. A thread takes one unit.
#include "formats/planar.cuh"
#include "quant/planar_units.h"

namespace lanewise {
namespace planar {

using namespace gpu;

constexpr int kThreads = 256;

struct Place {
  uint32_t row;
  int index;

  LANEWISE_DEVICE explicit Place(uint32_t units) : row(blockIdx.x * kThreads + threadIdx.x) {
    index = take_digit(row, units);
  }
};

__global__ void __launch_bounds__(kThreads) units_from_gguf(FromGgufParams params) {
  pdl_wait_and_trigger();
  const Place place(params.rows.layout.units);
  if (place.row >= params.rows.count) return;
  with_format(params.rows.layout.format, [&](auto format) __attribute__((always_inline)) {
    copy_from_gguf<decltype(format)>(params, place.row, place.index);
  });
}

__global__ void __launch_bounds__(kThreads) quantize_units(QuantizeParams params) {
  pdl_wait_and_trigger();
  const Place place(params.rows.layout.units);
  if (place.row >= params.rows.count) return;
  const float largest = load_float(params.largest, place.row / static_cast<uint32_t>(params.matrix_rows));
  float values[kUnitWeights];
  const int64_t first = (int64_t{blockIdx.x} * kThreads + threadIdx.x) * kUnitWeights;
  LANEWISE_UNROLL
  for (int i = 0; i < kUnitWeights; ++i) values[i] = load_float(params.values, first + i);
  with_format(params.rows.layout.format, [&](auto format) {
    quantize_unit<decltype(format)>(params, place.row, place.index, values, largest);
  });
}

__global__ void __launch_bounds__(kThreads) dequantize_units(DequantizeParams params) {
  const PlanarRows& rows = params.rows;
  const Place place(params.units);
  const int64_t row = lesser<int64_t>(place.row, rows.count - 1);
  const int index = params.first_unit + place.index;
  pdl_wait_and_trigger();
  Unit unit[1] = {};
  load_units(unit, rows.layout,
             {{rows.codes + row * rows.code_stride, rows.scales + row * rows.scale_stride}}, index);
  const UnitWeights weights(rows.layout, unit[0], index);
  const int64_t warp_first = int64_t{blockIdx.x} * kThreads + warp_id() * kLanes;
  if (params.dtype == DType::kF32) {
    if (place.row >= rows.count) return;
    LANEWISE_UNROLL
    for (int i = 0; i < 4; ++i)
      static_cast<F32x8*>(params.values)[4 * (warp_first + lane_id()) + i] = weights.values(i);
    return;
  }
  // Through shared memory, so that each store writes whole sectors.
  using Tile = SwizzledTile<kLanes, kUnitWeights>;
  const uint32_t base = warp_id() * Tile::kBytes;
  const auto stage = [&](auto type) {
    LANEWISE_UNROLL
    for (int i = 0; i < 4; ++i)
      *shared_at<Vector16>(base + Tile::place(lane_id(), i)) = weights.rounded<decltype(type)>(i);
  };
  params.dtype == DType::kBF16 ? stage(BF16{}) : stage(F16{});
  sync_warp();
  LANEWISE_UNROLL
  for (int i = 0; i < 4; ++i) {
    const int owner = 8 * i + lane_id() / 4;
    if (warp_first + owner >= rows.count * params.units) continue;
    static_cast<Vector16*>(params.values)[4 * warp_first + kLanes * i + lane_id()] =
        *shared_at<Vector16>(base + Tile::place(owner, lane_id() % 4));
  }
}

template <auto kKernel, class Params>
Status launch_units(const Context& context, const Params& params, int units, int shared_bytes = 0) {
  const int64_t threads = params.rows.count * units;
  if (threads > INT32_MAX) return {"the weight has over 2^36 elements; convert it in parts"};
  return launch<kKernel>(context, ceil_div(threads, kThreads), kThreads, shared_bytes, params);
}

}  // namespace planar

Status planar_from_gguf(const FromGgufParams& params, const gpu::Context& context) {
  return planar::launch_units<planar::units_from_gguf>(context, params, params.rows.layout.units);
}

Status planar_quantize(const QuantizeParams& params, const gpu::Context& context) {
  return planar::launch_units<planar::quantize_units>(context, params, params.rows.layout.units);
}

Status planar_dequantize(const DequantizeParams& params, const gpu::Context& context) {
  return planar::launch_units<planar::dequantize_units>(context, params, params.units,
                                                        planar::kThreads * planar::kUnitWeights * 2);
}

}  // namespace lanewise
