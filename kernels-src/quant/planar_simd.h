// Planar formats to and from floats, for rows [begin, end). Compiled once for each instruction set.
// clang-format off
#include "arch/cpu/bytes_simd.h"
#include "formats/lane_factors_simd.h"
#include "formats/units_simd.h"
// clang-format on

// The compiler vectorizes the format's own rounding rule.
template <class Format>
void quantize_rows_to(const QuantizeParams params, int64_t begin, int64_t end) {
  const int units = params.rows.layout.units;
  for (int64_t row = begin; Format::kCanQuantize && row < end; ++row) {
    const float largest = value_at(params.largest, row / params.matrix_rows);
    for (int index = 0; index < units; ++index) {
      float values[kUnitWeights];
      for (int i = 0; i < kUnitWeights; i += kLanes) {
        const int64_t at = (row * units + index) * kUnitWeights + i;
        store(values + i, load_floats(params.values.dtype, params.values.data, at));
      }
      planar::quantize_unit<Format>(params, row, index, values, largest);
    }
  }
}

inline void quantize_rows(const QuantizeParams& params, int64_t begin, int64_t end) {
  void (*quantize)(QuantizeParams, int64_t, int64_t) = nullptr;
  planar::with_format(params.rows.layout.format,
                      [&](auto type) { quantize = quantize_rows_to<decltype(type)>; });
  quantize(params, begin, end);
}

inline void dequantize_rows(const DequantizeParams& params, int64_t begin, int64_t end) {
  constexpr int kUnits = 32;
  const PlanarRows& rows = params.rows;
  const DecodeUnits decode = unit_decoder(rows.layout.format);
  for (int64_t row = begin; row < end; ++row) {
    for (int done = 0; done < params.units; done += kUnits) {
      const int count = lesser(kUnits, params.units - done);
      alignas(F32) float values[kUnits * kUnitWeights];
      decode(rows.layout, rows.codes + row * rows.code_stride, rows.scales + row * rows.scale_stride,
             params.first_unit + done, count, values);
      const DType dtype = params.dtype;
      void* to = element_at(params.values, dtype, (row * params.units + done) * kUnitWeights);
      for (int i = 0; i < count * kUnitWeights; i += kLanes) store_floats(dtype, to, i, load(values + i));
    }
  }
}
