// Dropout on a warp's scores.
#pragma once

#include "attention/common/gpu/scores.cuh"
#include "attention/dropout.h"

namespace lanewise::attention {

// A bit for each of a lane's scores, so the backward pass can draw the mask once and apply it twice.
template <int kTiles>
class KeptScores {
 public:
  // For the warp's 16 rows or keys from `tile_row`, by the other side from `first_other`.
  template <class Work>
  LANEWISE_DEVICE void draw(const AttentionParams& params, const Work& work, int tile_row, int first_other) {
    using namespace gpu;
    const DropoutMask mask(params, opaque(work.batch), work.kv_head);
    const auto word_of = [&](bool is_row, int index) {
      return is_row ? mask.row_word(index) : mask.key_word(index);
    };
    uint32_t own[Accumulator::kRowSlots];
    LANEWISE_UNROLL
    for (int slot = 0; slot < Accumulator::kRowSlots; ++slot)
      own[slot] = word_of(Work::kOwnsRows, work.first + opaque(tile_row + Accumulator::row(slot)));

    const int lane = opaque(lane_id()), first_column = opaque(Accumulator::column(0));
    uint32_t found = 0;
    LANEWISE_UNROLL
    for (int tile = 0; tile < kTiles; ++tile) {
      // Each lane hashes one column of two tiles, and they shuffle.
      if (tile % 2 == 0) found = word_of(!Work::kOwnsRows, first_other + 16 * tile + lane);
      uint32_t columns[16];
      LANEWISE_UNROLL
      for (int i = 0; i < Accumulator::kValues; ++i) {
        const int slot = Accumulator::slot_of(i), step = Accumulator::column_step(i);
        if (slot == 0) columns[step] = shuffle(found, tile % 2 * 16 + first_column + step);
        if (mask.keeps(own[slot], columns[step])) bits_[tile / kWordTiles] |= bit_of(tile, i);
      }
      bits_[tile / kWordTiles] = opaque(bits_[tile / kWordTiles]);
    }
  }

  LANEWISE_DEVICE bool operator()(int tile, int i) const {
    return bits_[tile / kWordTiles] & bit_of(tile, i);
  }

  // Multiplies the kept values by `factor`, and zeroes the others.
  LANEWISE_DEVICE void apply(gpu::Accumulator (&tiles)[kTiles], float factor) const {
    // Otherwise two calls would share their tests of the bits, in a register each.
    KeptScores kept = *this;
    LANEWISE_UNROLL
    for (uint32_t& word : kept.bits_) word = gpu::opaque(word);
    for_each_value(tiles,
                   [&](float value, int tile, int i) { return kept(tile, i) ? value * factor : 0.0f; });
  }

 private:
  static constexpr int kWordTiles = 32 / gpu::Accumulator::kValues;

  LANEWISE_DEVICE static uint32_t bit_of(int tile, int i) {
    return 1u << (tile % kWordTiles * gpu::Accumulator::kValues + i);
  }

  uint32_t bits_[ceil_div(kTiles, kWordTiles)] = {};
};

// The forward pass's dropout, between update_max and exponentiate. Dropped scores join their rows' sums here
// and are then masked, so the loop that follows is the same with dropout and without.
template <class Softmax, int kTiles>
LANEWISE_DEVICE void drop_scores(gpu::Accumulator (&scores)[kTiles], Softmax& softmax, const Problem& problem,
                                 const RowWork& work, int tile_row, int first_key) {
  KeptScores<kTiles> kept;
  kept.draw(problem.params, work, tile_row, first_key);
  LANEWISE_UNROLL
  for (int tile = 0; tile < kTiles; ++tile) {
    gpu::Accumulator dropped;
    LANEWISE_UNROLL
    for (int i = 0; i < gpu::Accumulator::kValues; ++i) {
      const float score = scores[tile].values[i];
      dropped.values[i] = kept(tile, i) ? -gpu::kInfinity : score;
      scores[tile].values[i] = kept(tile, i) ? score : -gpu::kInfinity;
    }
    softmax.exponentiate(dropped, problem.scale.factor);
  }
}

}  // namespace lanewise::attention
