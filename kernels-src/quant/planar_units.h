// Makes one unit of a planar weight, on any backend.
#pragma once

#include "formats/list.h"
#include "quant/planar_params.h"

namespace lanewise::planar {

template <class Format>
LANEWISE_INLINE void write_to(const PlanarRows& rows, int64_t row, int index, const Unit& unit) {
  write_unit<typename Format::Codes>(rows.layout, rows.codes + row * rows.code_stride,
                                     rows.scales + row * rows.scale_stride, index, unit);
}

template <class Format>
LANEWISE_INLINE void copy_from_gguf(const FromGgufParams& params, int64_t row, int index) {
  if constexpr (Format::kGguf.id >= 0) {
    constexpr uint32_t kUnits = Format::kGguf.block_units;
    const int64_t block = row * (params.rows.layout.units / kUnits) + index / kUnits;
    write_to<Format>(params.rows, row, index,
                     Format::read_gguf(params.raw + block * Format::kGguf.block_bytes, index % kUnits));
  }
}

template <class Format>
LANEWISE_INLINE void quantize_unit(const QuantizeParams& params, int64_t row, int index,
                                   const float (&values)[kUnitWeights], float largest) {
  if constexpr (Format::kCanQuantize)
    write_to<Format>(params.rows, row, index, Format::quantize(values, largest));
}

}  // namespace lanewise::planar
