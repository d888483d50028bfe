// The online softmax of a tile of 16 rows, in base 2.
#pragma once

#include "attention/common/gpu/scores.cuh"

namespace lanewise::attention {

// A sum of exponentials, kept as sum * 2^max. With no terms, max is finite, so -inf - max is never NaN.
struct ExpSum {
  float max = -FLT_MAX, sum = 0.0f;

  LANEWISE_DEVICE void add(ExpSum other) {
    const float top = fmaxf(max, other.max);
    sum = sum * gpu::fast_exp2(max - top) + other.sum * gpu::fast_exp2(other.max - top);
    max = top;
  }

  template <bool kIsPlain = false>
  LANEWISE_DEVICE void add_sink(Floats sinks, int head) {
    if (sinks.data) add({to_base_2<kIsPlain>(gpu::load_float(sinks, head)), 1.0f});
  }

  // 2^exponent divided by this sum, or 0 if it is empty.
  LANEWISE_DEVICE float share_of(float exponent) const {
    return sum == 0.0f ? 0.0f : gpu::fast_exp2(exponent - max) * gpu::fast_reciprocal(sum);
  }
};

// What the output so far must be multiplied by, now that some maxima have risen.
struct Rescale {
  bool is_needed;
  float factors[gpu::Accumulator::kRowSlots];

  template <int kTiles>
  LANEWISE_DEVICE void apply(gpu::Accumulator (&output)[kTiles]) const {
    if (!is_needed) return;
    for_each_value(output,
                   [&](float value, int, int i) { return value * factors[gpu::Accumulator::slot_of(i)]; });
  }
};

class OnlineSoftmax {
 public:
  // Raises the maxima to cover `scores`, and applies the factor to the scores of large rows.
  // With kRoundsAll, `exponentiate` rounds every product instead: an instruction for each score, but no
  // registers.
  template <bool kRoundsAll = false, int kTiles>
  LANEWISE_DEVICE Rescale update_max(gpu::Accumulator (&scores)[kTiles], float factor) {
    // Two independent chains for each row, to hide the latency of the comparisons.
    float tops[kSlots][2];
    LANEWISE_UNROLL
    for (int i = 0; i < 2 * kSlots; ++i) tops[i / 2][i % 2] = -gpu::kInfinity;
    for_each_value(scores, [&](float score, int, int i) {
      float& top = tops[gpu::Accumulator::slot_of(i)][i % 2];
      top = fmaxf(top, score);
      return score;
    });
    bool outgrown = false;
    LANEWISE_UNROLL
    for (int slot = 0; slot < kSlots; ++slot) {
      tops[slot][0] = fmaxf(tops[slot][0], tops[slot][1]) * factor;
      // A large row needs the slow path for every step in which it sees a key.
      const float max = rows_[slot].max;
      outgrown |= tops[slot][0] > (!kRoundsAll && is_large(max) ? -gpu::kInfinity : max + kHeadroom);
    }

    Rescale rescale{gpu::any_lane(outgrown), {}};
    if (!rescale.is_needed) return rescale;
    LANEWISE_UNROLL
    for (int slot = 0; slot < kSlots; ++slot) {
      const float top = gpu::Accumulator::across_row(tops[slot][0], gpu::Max{});
      // A row's maximum changes only for its own scores, so its bits do not depend on its neighbours.
      const float max = top > rows_[slot].max + kHeadroom ? top : rows_[slot].max;
      rescale.factors[slot] = gpu::fast_exp2(rows_[slot].max - max);
      rows_[slot] = {max, rows_[slot].sum * rescale.factors[slot]};
    }
    for_each_value(scores, [&](float score, int, int i) {
      return !kRoundsAll && is_large(rows_[gpu::Accumulator::slot_of(i)].max) ? rounded_product(score, factor)
                                                                              : score;
    });
    return rescale;
  }

  // Turns a tile of scores into unnormalized probabilities, and adds them to the rows' sums.
  // kIsBounded says that no score is large enough to need rounding: see has_bounded_scores.
  template <bool kRoundsAll = false, bool kIsBounded = false>
  LANEWISE_DEVICE gpu::Accumulator exponentiate(gpu::Accumulator tile, float factor) {
    LANEWISE_UNROLL
    for (int i = 0; i < tile.kValues; ++i) {
      ExpSum& row = rows_[tile.slot_of(i)];
      const float score = tile.values[i];
      tile.values[i] =
          gpu::fast_exp2(kIsBounded   ? fmaf(score, factor, -row.max)
                         : kRoundsAll ? rounded_product(score, factor) - row.max
                                      : fmaf(score, is_large(row.max) ? 1.0f : factor, -row.max));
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

  ExpSum rows_[kSlots];  // Each sum covers this lane's columns alone.
};

}  // namespace lanewise::attention
