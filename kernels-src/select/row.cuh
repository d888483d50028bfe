// Reads a row of any float dtype and any alignment, several quads at a time.
#pragma once

#include "arch/gpu.cuh"
#include "select/choose.h"
#include "select/order.h"

namespace lanewise::select {

inline constexpr int kQuadsInFlight = 4;

using Quad = gpu::Run<float, kQuad>;

struct Row {
  Floats values;
  int columns;

  LANEWISE_DEVICE static Row of(const TopKParams& params, int64_t row) {
    const int64_t offset = row * params.stride * size_of(params.x.dtype);
    return {{static_cast<const char*>(params.x.data) + offset, params.x.dtype}, params.columns};
  }

  // Each start is a multiple of kQuad. Columns past the end repeat some of the last quad's.
  LANEWISE_DEVICE void load(const int (&starts)[kQuadsInFlight], Quad (&quads)[kQuadsInFlight]) const {
    if (values.dtype == DType::kF32) return load_as<float>(starts, quads);
    gpu::Run<uint16_t, kQuad> halves[kQuadsInFlight];
    load_as<uint16_t>(starts, halves);
    LANEWISE_UNROLL
    for (int i = 0; i < kQuadsInFlight * kQuad; ++i) {
      const uint32_t bits = halves[i / kQuad].values[i % kQuad];
      quads[i / kQuad].values[i % kQuad] =
          values.dtype == DType::kBF16 ? gpu::unpack<gpu::BF16>(bits).x : gpu::unpack<gpu::F16>(bits).x;
    }
  }

 private:
  template <class Element>
  LANEWISE_DEVICE void load_as(const int (&starts)[kQuadsInFlight],
                               gpu::Run<Element, kQuad> (&quads)[kQuadsInFlight]) const {
    using Elements = gpu::Run<Element, kQuad>;
    const Element* data = static_cast<const Element*>(values.data);
    if (reinterpret_cast<uintptr_t>(data) % sizeof(Elements) == 0 && columns % kQuad == 0) {
      LANEWISE_UNROLL
      for (int i = 0; i < kQuadsInFlight; ++i)
        quads[i] = *reinterpret_cast<const Elements*>(data + lesser(starts[i], columns - kQuad));
    } else {
      LANEWISE_UNROLL
      for (int i = 0; i < kQuadsInFlight * kQuad; ++i)
        quads[i / kQuad].values[i % kQuad] = data[lesser(starts[i / kQuad] + i % kQuad, columns - 1)];
    }
  }
};

// A whole row, or the groups of it that a list of keys names.
struct Columns {
  Row row;
  int quads;
  const SortKey* groups = nullptr;
  int group_bits = 0;

  LANEWISE_DEVICE static Columns all_of(Row row) { return {row, ceil_div(row.columns, kQuad)}; }

  // The block's threads call visit(key) once for each column between them.
  template <class Visit>
  LANEWISE_DEVICE void for_each_key(Visit visit) const {
    const int threads = blockDim.x;
    LANEWISE_NO_UNROLL
    for (int first = gpu::thread_id(); first < quads; first += kQuadsInFlight * threads) {
      int starts[kQuadsInFlight];
      LANEWISE_UNROLL
      for (int i = 0; i < kQuadsInFlight; ++i) starts[i] = start_of(first + i * threads);
      Quad loaded[kQuadsInFlight];
      row.load(starts, loaded);
      LANEWISE_UNROLL
      for (int i = 0; i < kQuadsInFlight; ++i) {
        if (starts[i] >= row.columns) continue;
        LANEWISE_UNROLL
        for (int j = 0; j < kQuad; ++j) {
          if (starts[i] + j < row.columns) visit(sort_key(loaded[i].values[j], starts[i] + j));
        }
      }
    }
  }

 private:
  LANEWISE_DEVICE int start_of(int quad) const {
    if (quad >= quads) return row.columns;
    const int place = quad * kQuad;
    if (group_bits == 0) return place;
    return (index_part(groups[place >> group_bits]) << group_bits) + (place & ((1 << group_bits) - 1));
  }
};

}  // namespace lanewise::select
