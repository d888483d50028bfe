// Reads a row of any float dtype and any alignment, several quads (four columns) at a time.
#pragma once

#include "arch/gpu.cuh"
#include "select/choose.h"
#include "select/order.h"

namespace lanewise::select {

using Quad = gpu::AlignedArray<float, kQuad>;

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
    gpu::AlignedArray<uint16_t, kQuad> halves[kQuadsInFlight];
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
                               gpu::AlignedArray<Element, kQuad> (&quads)[kQuadsInFlight]) const {
    using Elements = gpu::AlignedArray<Element, kQuad>;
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

// The value part of a SortKey for a column past the end. It sorts after everything, NaN included.
inline constexpr uint32_t kNoValue = UINT32_MAX;

// A thread's sort keys, with values and indices kept apart, so that most of the work on them is 32-bit.
struct KeyBatch {
  static constexpr int kKeys = kQuadsInFlight * kQuad;

  int starts[kQuadsInFlight];
  uint32_t values[kKeys];

  LANEWISE_DEVICE uint32_t index(int i) const { return starts[i / kQuad] + i % kQuad; }
  LANEWISE_DEVICE SortKey key(int i) const { return SortKey{values[i]} << 32 | index(i); }
};

// A whole row, or the groups of it that a list of keys names.
struct Columns {
  Row row;
  int quads;
  bool holds_value_parts;  // The row holds the value parts of sort keys, not floats.
  const SortKey* groups = nullptr;
  int group_bits = 0;

  // The block's threads call visit(batch) until they have covered the columns.
  template <class Visit>
  LANEWISE_DEVICE void for_each_batch(Visit visit) const {
    const int threads = blockDim.x;
    LANEWISE_NO_UNROLL
    for (int first = gpu::thread_id(); first < quads; first += kQuadsInFlight * threads) {
      KeyBatch batch;
      LANEWISE_UNROLL
      for (int i = 0; i < kQuadsInFlight; ++i) batch.starts[i] = start_of(first + i * threads);
      Quad loaded[kQuadsInFlight];
      row.load(batch.starts, loaded);
      LANEWISE_UNROLL
      for (int i = 0; i < batch.kKeys; ++i)
        batch.values[i] = bit_cast<uint32_t>(loaded[i / kQuad].values[i % kQuad]);
      if (!holds_value_parts) {
        LANEWISE_UNROLL
        for (int i = 0; i < batch.kKeys; ++i) batch.values[i] = ~rank_of(bit_cast<float>(batch.values[i]));
      }
      if (batch.starts[kQuadsInFlight - 1] > row.columns - kQuad || groups) {
        LANEWISE_UNROLL
        for (int i = 0; i < batch.kKeys; ++i) {
          if (i % kQuad >= row.columns - batch.starts[i / kQuad]) batch.values[i] = kNoValue;
        }
      }
      visit(batch);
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
