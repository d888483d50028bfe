// The weight formats as the ops take them: a code for each, which `weight_formats` lists for Python.
#pragma once

#include "binding/layout.h"
#include "formats/planes.h"

#pragma GCC visibility push(hidden)
namespace lanewise::binding {

inline constexpr int64_t kDenseCode = 0, kMxfp4Code = 1, kFirstPlanarCode = 2;

struct PlanarFormat {
  std::string name;
  int place, group_shift;
  int bits;         // Of a code.
  int block_units;  // What a row's units are a multiple of.
  planar::GgufType gguf;
  bool can_quantize;
  planar::Layout (*layout_of)(int place, int units, int group_shift);

  planar::Layout layout(int units) const { return layout_of(place, units, group_shift); }
};

const PlanarFormat& planar_format(const Call& call, int64_t code);

// Checks codes [..., N, bytes] and scales [..., N, bytes], whose widths give K.
planar::Layout planar_layout(const Call& call, const Argument& codes, const Argument& scales, int64_t code);

}  // namespace lanewise::binding
#pragma GCC visibility pop
