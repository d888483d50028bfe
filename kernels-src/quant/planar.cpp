// Conversions to and from the planar formats, on the CPU.
#include "arch/cpu/rows.h"
#include "arch/cpu/tasks.h"
#include "formats/half_blocks.h"
#include "formats/tables.h"
#include "quant/planar_units.h"

#define LANEWISE_SIMD_SOURCE "quant/planar_simd.h"
#include "arch/cpu/for_each_isa.h"

namespace lanewise {
namespace {

template <class Params, class Rows>
Status convert(const Params& params, int units, const cpu::Context& context, Rows rows) {
  context.parallel_for(params.rows.count, cpu::grain_for(units * planar::kUnitWeights),
                       [&](int64_t begin, int64_t end) { rows(params, begin, end); });
  return {};
}

// With a block's units unrolled, each one's shifts and offsets are constants.
template <class Format>
void rows_from_gguf(const FromGgufParams params, int64_t begin, int64_t end) {
  constexpr int kUnits = Format::kGguf.block_units;
  for (int64_t row = begin; row < end; ++row) {
    for (int block = 0; block < params.rows.layout.units / kUnits; ++block) {
      LANEWISE_UNROLL
      for (int i = 0; i < kUnits; ++i) planar::copy_from_gguf<Format>(params, row, block * kUnits + i);
    }
  }
}

}  // namespace

Status planar_from_gguf(const FromGgufParams& params, const cpu::Context& context) {
  void (*rows)(FromGgufParams, int64_t, int64_t) = nullptr;
  planar::with_format(params.rows.layout.format, [&](auto type) { rows = rows_from_gguf<decltype(type)>; });
  return convert(params, params.rows.layout.units, context, rows);
}

Status planar_quantize(const QuantizeParams& params, const cpu::Context& context) {
  return convert(params, params.rows.layout.units, context, LANEWISE_FOR_ISA(context.isa, quantize_rows));
}

Status planar_dequantize(const DequantizeParams& params, const cpu::Context& context) {
  return convert(params, params.units, context, LANEWISE_FOR_ISA(context.isa, dequantize_rows));
}

}  // namespace lanewise
