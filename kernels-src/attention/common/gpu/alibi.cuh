// ALiBi on a warp's scores.
#pragma once

#include "attention/common/gpu/scores.cuh"

namespace lanewise::attention {

// The scores are in base 2: the warp's 16 rows or keys from `tile_row`, by the other side from `first_other`.
template <class Work, int kTiles>
LANEWISE_DEVICE void add_alibi(gpu::Accumulator (&scores)[kTiles], const AttentionParams& params,
                               const Work& work, int tile_row, int first_other) {
  using namespace gpu;
  struct Line {
    float slope;
    int position;  // The key that the row sits on.
  };
  const auto line_of = [&](int index) {
    const Row row = work.row_at(index);
    return Line{-kLog2E * params.alibi.slope(opaque(work.sequence), row.head), row.token + work.diagonal()};
  };
  const int first_column = opaque(Accumulator::column(0));
  int own[Accumulator::kRowSlots];
  LANEWISE_UNROLL
  for (int slot = 0; slot < Accumulator::kRowSlots; ++slot)
    own[slot] = work.own(opaque(tile_row + Accumulator::row(slot)));

  if constexpr (Work::kOwnsRows) {
    float slopes[Accumulator::kRowSlots], offsets[Accumulator::kRowSlots];
    LANEWISE_UNROLL
    for (int slot = 0; slot < Accumulator::kRowSlots; ++slot) {
      const Line line = line_of(own[slot]);
      slopes[slot] = line.slope;
      offsets[slot] = static_cast<float>(first_other + first_column - line.position);
    }
    for_each_value(scores, [&](float score, int tile, int i) {
      const int slot = Accumulator::slot_of(i);
      return fmaf(slopes[slot], fabsf(offsets[slot] + (16 * tile + Accumulator::column_step(i))), score);
    });
  } else {
    Line found{};
    LANEWISE_UNROLL
    for (int tile = 0; tile < kTiles; ++tile) {
      // Finding a row's token and head takes a division, so each lane finds one of two tiles' rows, and they
      // shuffle.
      if (tile % 2 == 0)
        found = line_of(lesser(first_other + 16 * tile + opaque(lane_id()), work.others.end - 1));
      LANEWISE_UNROLL
      for (int i = 0; i < Accumulator::kValues; ++i) {
        const int column = tile % 2 * 16 + first_column + Accumulator::column_step(i);
        const int distance = own[Accumulator::slot_of(i)] - shuffle(found.position, column);
        scores[tile].values[i] =
            fmaf(shuffle(found.slope, column), fabsf(static_cast<float>(distance)), scores[tile].values[i]);
        if (i % 4 == 3) limit_lookahead();
      }
    }
  }
}

}  // namespace lanewise::attention
