// The online softmax of 16 rows of integer scores, one block of keys at a time.
//
// A score arrives as the float kInt8SumOrigin + dot. The origin joins the row's maximum in the addend of the
// one FMA that makes the exponent, so a score costs no more than a float would. Rounding that addend moves a
// block's scores by less than one unit of the dot product.
#pragma once

#include "arch/nvidia/int8.cuh"
#include "attention/common/gpu/softmax.cuh"
#include "attention/eight_bit/params.h"

namespace lanewise::attention {

using BlockScores = gpu::Accumulator[kInt8BlockKeys / 16];

class Int8Softmax {
 public:
  // Starts a block. Gives whether this lane needs `raise_max`, which all lanes must then call.
  LANEWISE_DEVICE bool start(const BlockScores& scores, const float (&query_factors)[2], float key_scale) {
    bool is_unusual = false;
    LANEWISE_UNROLL
    for (int slot = 0; slot < 2; ++slot) {
      // Never 0, which would make a masked score NaN.
      factors_[slot] = fmaf(query_factors[slot], key_scale, FLT_MIN);
      addends_[slot] = fmaf(-gpu::kInt8SumOrigin, factors_[slot], -rows_[slot].max);
      is_unusual |= fmaf(top_of(scores, slot), factors_[slot], addends_[slot]) > kHeadroom;
      is_unusual |= factors_[slot] > kCoarse;
    }
    return is_unusual;
  }

  // Raises the maxima to cover the block, and rescales the output to match.
  template <int kTiles>
  LANEWISE_DEVICE void raise_max(BlockScores& scores, gpu::Accumulator (&output)[kTiles]) {
    using namespace gpu;
    const auto exponent = [&](float score, int slot) {
      return rounded_product(score - kInt8SumOrigin, factors_[slot]);
    };
    Rescale rescale{false, {}};
    LANEWISE_UNROLL
    for (int slot = 0; slot < 2; ++slot) {
      const float top = Accumulator::across_row(exponent(top_of(scores, slot), slot), Max{});
      // Half the headroom, so that a row which only nears its limit does not bring the warp back here.
      const bool is_outgrown = top > rows_[slot].max + kHeadroom / 2;
      const float max = is_outgrown ? top : rows_[slot].max;
      rescale.is_needed |= is_outgrown;
      rescale.factors[slot] = fast_exp2(rows_[slot].max - max);
      rows_[slot] = {max, rows_[slot].sum * rescale.factors[slot]};
    }
    rescale.is_needed = any_lane(rescale.is_needed);
    rescale.apply(output);
    for_each_value(scores, [&](float score, int, int i) { return exponent(score, Accumulator::slot_of(i)); });
    LANEWISE_UNROLL
    for (int slot = 0; slot < 2; ++slot) {
      factors_[slot] = 1.0f;
      addends_[slot] = -rows_[slot].max;
    }
  }

  // Turns a tile of the block's scores into unnormalized probabilities, and adds them to the rows' sums.
  LANEWISE_DEVICE gpu::Accumulator exponentiate(gpu::Accumulator tile) {
    LANEWISE_UNROLL
    for (int i = 0; i < tile.kValues; ++i) {
      const int slot = tile.slot_of(i);
      tile.values[i] = gpu::fast_exp2(fmaf(tile.values[i], factors_[slot], addends_[slot]));
      rows_[slot].sum += tile.values[i];
    }
    return tile;
  }

  LANEWISE_DEVICE ExpSum total(int slot) const {
    return {rows_[slot].max, gpu::Accumulator::across_row(rows_[slot].sum, gpu::Sum{})};
  }

 private:
  static constexpr float kHeadroom = 8.0f;  // How far the maximum may lag.
  // With a larger factor, one unit would cost a probability more than its rounding to bf16 does.
  static constexpr float kCoarse = 0x1p-7f;

  LANEWISE_DEVICE static float top_of(const BlockScores& scores, int slot) {
    float top = scores[0].values[2 * slot];
    LANEWISE_UNROLL
    for (const gpu::Accumulator& tile : scores) {
      LANEWISE_UNROLL
      for (int i = 2 * slot; i < tile.kValues; i += 4)
        top = gpu::largest_int8_sum(top, tile.values[i], tile.values[i + 1]);
    }
    return top;
  }

  ExpSum rows_[2];                 // Each sum covers this lane's columns alone.
  float factors_[2], addends_[2];  // From the block's scores to exponents.
};

}  // namespace lanewise::attention
