// The running softmax of a tile of 16 rows, in base 2.
#pragma once

#include <cfloat>

#include "arch/gpu.cuh"
#include "attention/params.h"

namespace lanewise::attention {

inline constexpr float kLog2E = 1.4426950408889634f;

// A sum of exponentials, kept as sum * 2^max. With no terms, max is finite, so -inf - max is never NaN.
struct ExpSum {
  float max = -FLT_MAX, sum = 0.0f;

  LANEWISE_DEVICE void add(ExpSum other) {
    const float top = fmaxf(max, other.max);
    sum = sum * gpu::fast_exp2(max - top) + other.sum * gpu::fast_exp2(other.max - top);
    max = top;
  }

  LANEWISE_DEVICE void add_sink(Floats sinks, int head) {
    if (sinks.data) add({gpu::load_float(sinks, head) * kLog2E, 1.0f});
  }

  // The share of this sum that 2^exponent is.
  LANEWISE_DEVICE float share_of(float exponent) const {
    return sum == 0.0f ? 0.0f : gpu::fast_exp2(exponent - max) * gpu::fast_reciprocal(sum);
  }

  LANEWISE_DEVICE float log2() const { return max + gpu::fast_log2(sum); }
};

// Turns dot products into exponents. Usually that is one positive factor, which rides along with the
// subtraction of the maximum. Anything else takes a pass of its own first.
struct ScoreScale {
  float before, softcap, factor;
  bool needs_pass;

  explicit ScoreScale(const AttentionParams& params)
      : before(params.softcap > 0.0f ? 2.0f * kLog2E * params.scale / params.softcap : params.scale),
        softcap(params.softcap),
        needs_pass(params.softcap > 0.0f || !(params.scale >= FLT_MIN)) {
    factor = needs_pass ? kLog2E : params.scale * kLog2E;
  }

  LANEWISE_DEVICE float pass(float dot) const {
    const float capped = softcap - 2.0f * softcap * gpu::fast_reciprocal(gpu::fast_exp2(dot * before) + 1.0f);
    return softcap > 0.0f ? capped : dot * before;
  }
};

class RunningSoftmax {
 public:
  // Raises the maximum to cover `scores`, and keeps `output` in the same unit.
  template <int kKeyTiles, int kChannelTiles>
  LANEWISE_DEVICE void follow_max(gpu::Accumulator (&scores)[kKeyTiles],
                                  gpu::Accumulator (&output)[kChannelTiles], float factor) {
    float tops[kSlots];
    LANEWISE_UNROLL
    for (float& top : tops) top = -gpu::kInfinity;
    for_each(scores, [&](float score, int slot) {
      tops[slot] = fmaxf(tops[slot], score);
      return score;
    });
    bool outgrown = false;
    LANEWISE_UNROLL
    for (int slot = 0; slot < kSlots; ++slot) outgrown |= tops[slot] * factor > rows_[slot].max + kHeadroom;

    if (gpu::any_lane(outgrown)) {
      float shrink[kSlots];
      LANEWISE_UNROLL
      for (int slot = 0; slot < kSlots; ++slot) {
        const float top = gpu::Accumulator::across_row(tops[slot], gpu::Max{}) * factor;
        // A row moves only for its own scores, so its bits do not depend on its neighbours.
        const float max = top > rows_[slot].max + kHeadroom ? top : rows_[slot].max;
        shrink[slot] = gpu::fast_exp2(rows_[slot].max - max);
        rows_[slot] = {max, rows_[slot].sum * shrink[slot]};
      }
      for_each(output, [&](float value, int slot) { return value * shrink[slot]; });
    }
  }

  // Exponentiates a tile of scores, and counts it into the sums.
  LANEWISE_DEVICE gpu::Accumulator weigh(gpu::Accumulator tile, float factor) {
    LANEWISE_UNROLL
    for (int i = 0; i < tile.kValues; ++i) {
      ExpSum& row = rows_[tile.slot_of(i)];
      tile.values[i] = gpu::fast_exp2(fmaf(tile.values[i], factor, -row.max));
      row.sum += tile.values[i];
    }
    return tile;
  }

  LANEWISE_DEVICE ExpSum total(int slot) const {
    return {rows_[slot].max, gpu::Accumulator::across_row(rows_[slot].sum, gpu::Sum{})};
  }

 private:
  static constexpr int kSlots = gpu::Accumulator::kRowSlots;
  // The maximum may lag by this much, so the output is seldom rescaled after the first keys.
  static constexpr float kHeadroom = 4.0f;

  template <int kTiles, class Change>
  LANEWISE_DEVICE static void for_each(gpu::Accumulator (&tiles)[kTiles], Change change) {
    LANEWISE_UNROLL
    for (gpu::Accumulator& tile : tiles) {
      LANEWISE_UNROLL
      for (int i = 0; i < tile.kValues; ++i) tile.values[i] = change(tile.values[i], tile.slot_of(i));
    }
  }

  ExpSum rows_[kSlots];  // Each sum covers this lane's columns alone.
};

}  // namespace lanewise::attention
