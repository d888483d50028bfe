// Conversions to and from the planar formats, on the CPU.
#include "arch/cpu/rows.h"
#include "arch/cpu/tasks.h"
#include "quant/planar_units.h"

namespace lanewise {
namespace {

using planar::kUnitWeights;

// Calls body(format, row, index) for the first `units` units of each row.
template <class Body>
Status for_each_unit(const PlanarRows& rows, int units, const cpu::Context& context, Body body) {
  context.parallel_for(rows.count, cpu::grain_for(units * kUnitWeights), [&](int64_t begin, int64_t end) {
    planar::with_format(rows.layout.format, [&](auto format) {
      for (int64_t row = begin; row < end; ++row) {
        for (int index = 0; index < units; ++index) body(format, row, index);
      }
    });
  });
  return {};
}

}  // namespace

Status planar_from_gguf(const FromGgufParams& params, const cpu::Context& context) {
  return for_each_unit(params.rows, params.rows.layout.units, context,
                       [&](auto format, int64_t row, int index) {
                         planar::copy_from_gguf<decltype(format)>(params, row, index);
                       });
}

Status planar_quantize(const QuantizeParams& params, const cpu::Context& context) {
  const int units = params.rows.layout.units;
  return for_each_unit(params.rows, units, context, [&](auto format, int64_t row, int index) {
    float values[kUnitWeights];
    const Floats from{params.values.address((row * units + index) * kUnitWeights), params.values.dtype};
    cpu::widen_row(context.isa, from, kUnitWeights, values);
    planar::quantize_unit<decltype(format)>(params, row, index, values,
                                            cpu::value_at(params.largest, row / params.matrix_rows));
  });
}

Status planar_dequantize(const DequantizeParams& params, const cpu::Context& context) {
  const PlanarRows& rows = params.rows;
  return for_each_unit(rows, params.units, context, [&](auto format, int64_t row, int index) {
    float values[kUnitWeights];
    planar::read_weights<decltype(format)>(rows.layout, rows.codes + row * rows.code_stride,
                                           rows.scales + row * rows.scale_stride, params.first_unit + index,
                                           values);
    cpu::narrow_row(
        context.isa, values, kUnitWeights, params.dtype,
        cpu::element_at(params.values, params.dtype, (row * params.units + index) * kUnitWeights));
  });
}

}  // namespace lanewise
