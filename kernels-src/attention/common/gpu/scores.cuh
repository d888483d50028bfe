// From dot products to base-2 exponents: the scale, the softcap, and everything that can hide a key.
#pragma once

#include <cfloat>

#include "attention/choose.h"
#include "attention/common/gpu/tile_map.cuh"

namespace lanewise::attention {

// From natural logs to base 2 and back. A factor of log2(e) would overflow near finfo.min, so past kFarLogit
// the slope is 1. That keeps the order, which is all that a softmax sees of values so far apart.
// The plain kernel takes no bias, and would spill for it on Thor, so it keeps to the factor.
inline constexpr float kFarLogit = 0x1p100f;

template <bool kIsPlain = false>
LANEWISE_DEVICE float to_base_2(float natural, float base_2_addend = 0.0f) {
  if (kIsPlain) return natural * kLog2E + base_2_addend;
  return fmaf(fminf(fmaxf(natural, -kFarLogit), kFarLogit), kLog2E - 1.0f, natural + base_2_addend);
}

template <bool kIsPlain = false>
LANEWISE_DEVICE float to_natural(float base_2) {
  if (kIsPlain) return base_2 / kLog2E;
  constexpr float kFar = kFarLogit * kLog2E;
  return fmaf(fminf(fmaxf(base_2, -kFar), kFar), 1.0f / kLog2E - 1.0f, base_2);
}

// The exponent `score * factor - max` is one FMA, so the top score leaves the rounding error of `max`, not 0.
// That error grows with `max` until exp2 overflows. So a large row rounds its products first, in both passes.
LANEWISE_DEVICE bool is_large(float max) { return fabsf(max) > kLargestUsefulLse; }

// Adding 0 keeps the compiler from fusing the product into what follows.
LANEWISE_DEVICE float rounded_product(float score, float factor) { return fmaf(score, factor, 0.0f); }

// Usually the scale is one positive factor, which rides along with the subtraction of the maximum. Anything
// else takes a pass of its own first, and leaves a factor of 1.
struct ScoreScale {
  float before, cap, factor, per_factor;
  bool needs_pass;

  explicit ScoreScale(const AttentionParams& params) : needs_pass(needs_scale_pass(params)) {
    const float softcap = lesser(params.softcap, 0x1p60f);  // A larger one would overflow, to no effect.
    before = params.scale * kLog2E * (softcap > 0.0f ? 2.0f / softcap : 1.0f);
    cap = softcap * kLog2E;
    factor = needs_pass ? 1.0f : before;
    per_factor = 1.0f / factor;
  }

  LANEWISE_DEVICE float tanh(float dot) const {
    const float exponent = dot * before,
                far = 1.0f - 2.0f * gpu::fast_reciprocal(gpu::fast_exp2(exponent) + 1.0f);
    // Near 0, where a large cap puts every score, that difference cancels. There tanh(x) is x.
    return fabsf(exponent) < 0x1p-6f ? exponent * (0.5f / kLog2E) : far;
  }
};

// What every attention kernel is given.
struct Problem {
  AttentionParams params;
  Grid grid;
  ScoreScale scale;
  TileMap map;
};

// Replaces each of a lane's accumulator values by change(value, tile, i).
template <int kTiles, class Change>
LANEWISE_DEVICE void for_each_value(gpu::Accumulator (&tiles)[kTiles], Change change) {
  LANEWISE_UNROLL
  for (int tile = 0; tile < kTiles; ++tile) {
    LANEWISE_UNROLL
    for (int i = 0; i < gpu::Accumulator::kValues; ++i)
      tiles[tile].values[i] = change(tiles[tile].values[i], tile, i);
  }
}

template <int kTiles>
LANEWISE_DEVICE void scale_scores(gpu::Accumulator (&scores)[kTiles], const ScoreScale& scale) {
  if (scale.cap > 0.0f) {
    for_each_value(scores, [&](float dot, int, int) { return scale.cap * scale.tanh(dot); });
  } else {
    for_each_value(scores, [&](float dot, int, int) { return dot * scale.before; });
  }
}

// Applies the window to a warp's scores: its 16 rows from `tile_row`, by the other side from `first_other`.

template <class Work, int kTiles>
LANEWISE_DEVICE void mask_by_position(gpu::Accumulator (&scores)[kTiles], const Work& work, int tile_row,
                                      int first_other) {
  using gpu::Accumulator;
  uint32_t skipped[Accumulator::kRowSlots], count[Accumulator::kRowSlots];
  LANEWISE_UNROLL
  for (int slot = 0; slot < Accumulator::kRowSlots; ++slot) {
    const Range visible = work.visible(gpu::opaque(tile_row + Accumulator::row(slot)));
    skipped[slot] = gpu::opaque(first_other + Accumulator::column(0) - visible.begin);
    count[slot] = visible.size();
  }
  for_each_value(scores, [&](float score, int tile, int i) {
    const int slot = Accumulator::slot_of(i);
    return skipped[slot] + 16 * tile + Accumulator::column_step(i) < count[slot] ? score : -gpu::kInfinity;
  });
}

// The 16 columns of one tile of scores: keys, or query rows when the block owns keys. Columns past the end
// are clamped to the last.
template <class Work>
class TileColumns {
 public:
  LANEWISE_DEVICE TileColumns(const Work& work, int first)
      : first_(lesser(first, work.others.end - 1)), last_(work.others.end - 1 - first_), work_(work) {}

  // Calls visit(i, entry) for each of a lane's values, with its entry of a mask or of the document ids. That
  // lies at start + own_offset(slot), plus the column's key, or row_offset(row) if the column is a query row.
  template <class Value, class OwnOffset, class RowOffset, class Visit>
  LANEWISE_DEVICE void for_each(const Value* start, OwnOffset own_offset, RowOffset row_offset,
                                Visit visit) const {
    using gpu::Accumulator;
    // Finding a query row's token and head takes a division, so each lane finds one and they shuffle.
    int64_t found = 0;
    const uint32_t first_column = gpu::opaque(Accumulator::column(0));
    if constexpr (!Work::kOwnsRows) {
      found = row_offset(work_.row_at(first_ + lesser<uint32_t>(gpu::lane_id() % 16, last_))) * sizeof(Value);
    }
    LANEWISE_UNROLL
    for (int i = 0; i < Accumulator::kValues; ++i) {
      const uint32_t column = first_column + Accumulator::column_step(i);
      const Value* own = start + own_offset(Accumulator::slot_of(i));
      if constexpr (Work::kOwnsRows) {
        const uint32_t bytes = lesser<uint32_t>(column * sizeof(Value), last_ * sizeof(Value));
        visit(i, read(own + first_, bytes));
      } else {
        visit(i, read(own, gpu::shuffle(found, column)));
      }
    }
  }

 private:
  template <class Value>
  LANEWISE_DEVICE static Value read(const Value* from, uint64_t bytes) {
    return gpu::load_global<Value>(reinterpret_cast<const uint8_t*>(from) + bytes);
  }

  int first_;
  uint32_t last_;
  const Work& work_;
};

// Applies the mask and the documents. A masked score is replaced by -inf: adding -inf would leave a NaN.
template <class Work>
LANEWISE_DEVICE void mask_by_content(gpu::Accumulator& scores, const Problem& problem, const Work& work,
                                     int tile_row, int first_other) {
  using namespace gpu;
  const TileColumns<Work> columns(work, first_other);
  Row own[Accumulator::kRowSlots];
  LANEWISE_UNROLL
  for (int slot = 0; slot < Accumulator::kRowSlots; ++slot) {
    const int index = work.own(tile_row + Accumulator::row(slot));
    own[slot] = Work::kOwnsRows ? work.row_at(index) : Row{index, 0};
  }

  const AttentionMask& mask = problem.params.mask;
  const auto mask_row = [&](Row row) {
    return static_cast<uint32_t>(row.head) * mask.head_stride +
           static_cast<uint32_t>(row.token) * mask.query_stride;
  };
  const auto apply_mask = [&](auto type, auto change) {
    columns.for_each(
        static_cast<const decltype(type)*>(mask.data) + work.batch * mask.batch_stride,
        [&](int slot) { return Work::kOwnsRows ? mask_row(own[slot]) : own[slot].token; }, mask_row,
        [&](int i, auto entry) { scores.values[i] = change(scores.values[i], entry); });
  };
  const auto add = [](float score, float bias) { return bias == -kInfinity ? bias : to_base_2(bias, score); };
  if (mask.data && mask.is_bool) {
    apply_mask(uint8_t{}, [](float score, uint32_t keeps) { return keeps ? score : -kInfinity; });
  } else if (mask.data && mask.dtype == DType::kF32) {
    apply_mask(float{}, add);
  } else if (mask.data && mask.dtype == DType::kBF16) {
    apply_mask(uint16_t{}, [&](float score, uint32_t bits) { return add(score, unpack<BF16>(bits).x); });
  } else if (mask.data) {
    apply_mask(uint16_t{}, [&](float score, uint32_t bits) { return add(score, unpack<F16>(bits).x); });
  }
  if (problem.map.ids) {
    const int64_t* ids = problem.map.ids + int64_t{work.batch} * problem.params.queries;
    columns.for_each(
        ids, [](int) { return 0; }, [](Row row) { return int64_t{row.token}; },
        [&](int i, int64_t id) {
          if (id != ids[own[Accumulator::slot_of(i)].token]) scores.values[i] = -kInfinity;
        });
  }
}

// Unrolled, this code would dwarf the main loop. But registers cannot be indexed at run time, so each
// iteration masks tile 0 and rotates the array.
template <class Work, int kTiles>
LANEWISE_DEVICE void mask_by_content(gpu::Accumulator (&scores)[kTiles], const Problem& problem,
                                     const Work& work, int tile_row, int first_other) {
  constexpr int kUnrolled = kTiles == 2 && gpu::kVendor == gpu::Vendor::kRdna3 ? 2 : 1;
#pragma unroll kUnrolled
  for (int pass = 0; pass < kTiles; ++pass) {
    gpu::Accumulator front = scores[0];
    mask_by_content(front, problem, work, gpu::opaque(tile_row), first_other + 16 * pass);
    LANEWISE_UNROLL
    for (int tile = 1; tile < kTiles; ++tile) scores[tile - 1] = scores[tile];
    scores[kTiles - 1] = front;
  }
}

}  // namespace lanewise::attention
