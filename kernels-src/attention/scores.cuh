// From dot products to base-2 exponents: the scale, the softcap, and everything that can hide a key.
#pragma once

#include <cfloat>

#include "attention/tile_map.cuh"

namespace lanewise::attention {

inline constexpr float kLog2E = 1.4426950408889634f;

// Usually the scale is one positive factor, which rides along with the subtraction of the maximum. Anything
// else takes a pass of its own first, and leaves a factor of 1.
struct ScoreScale {
  float before, cap, factor;
  bool needs_pass;

  explicit ScoreScale(const AttentionParams& params)
      : before(params.scale * kLog2E * (params.softcap > 0.0f ? 2.0f / params.softcap : 1.0f)),
        cap(params.softcap * kLog2E),
        needs_pass(cap > 0.0f || !(params.scale >= FLT_MIN) || (params.mask.data && !params.mask.is_bool)) {
    factor = needs_pass ? 1.0f : before;
  }

  LANEWISE_DEVICE float tanh(float dot) const {
    return 1.0f - 2.0f * gpu::fast_reciprocal(gpu::fast_exp2(dot * before) + 1.0f);
  }
};

// What every attention kernel is given.
struct Problem {
  AttentionParams params;
  Grid grid;
  ScoreScale scale;
  TileMap map;
};

// Calls change(value, tile, i) for each of a lane's values, and keeps what it returns.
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

// The scores of a warp's 16 own lines from `line`, against the other side's from `first_other`.

template <class Work, int kTiles>
LANEWISE_DEVICE void hide_by_position(gpu::Accumulator (&scores)[kTiles], const Work& work, int line,
                                      int first_other) {
  using gpu::Accumulator;
  uint32_t skipped[Accumulator::kRowSlots], count[Accumulator::kRowSlots];
  LANEWISE_UNROLL
  for (int slot = 0; slot < Accumulator::kRowSlots; ++slot) {
    const Range visible = work.visible(gpu::unhoisted(line + Accumulator::row(slot)));
    skipped[slot] = gpu::unhoisted(first_other + Accumulator::column(0) - visible.begin);
    count[slot] = visible.size();
  }
  for_each_value(scores, [&](float score, int tile, int i) {
    const int slot = Accumulator::slot_of(i);
    return skipped[slot] + 16 * tile + Accumulator::column_step(i) < count[slot] ? score : -gpu::kInfinity;
  });
}

// A hidden score is replaced, not added to, in case it is NaN.
template <class Work>
LANEWISE_DEVICE void hide_by_content(gpu::Accumulator& scores, const Problem& problem, const Work& work,
                                     int line, int first_other) {
  using namespace gpu;
  Row rows[Accumulator::kValues];
  int keys[Accumulator::kValues];
  LANEWISE_UNROLL
  for (int i = 0; i < Accumulator::kValues; ++i) {
    const int own = work.own(line + Accumulator::row(Accumulator::slot_of(i)));
    const int other = lesser(first_other + Accumulator::column(i), work.others.end - 1);
    rows[i] = work.row_at(Work::kOwnsRows ? own : other);
    keys[i] = Work::kOwnsRows ? other : own;
  }
  const auto for_each_pair = [&](auto change) {
    LANEWISE_UNROLL
    for (int i = 0; i < Accumulator::kValues; ++i)
      scores.values[i] = change(scores.values[i], rows[i], keys[i]);
  };

  const AttentionMask& mask = problem.params.mask;
  const auto place = [&](Row row, int key) {
    return work.batch * mask.batch_stride + row.head * mask.head_stride + row.token * mask.query_stride + key;
  };
  // A finite bias stays finite in base 2.
  const auto add = [](float score, float bias) {
    const float exponent = fmaf(bias, kLog2E, score);
    return bias == -kInfinity ? bias : exponent < -FLT_MAX ? -FLT_MAX : exponent;
  };
  if (mask.data && mask.is_bool) {
    for_each_pair([&](float score, Row row, int key) {
      return static_cast<const uint8_t*>(mask.data)[place(row, key)] ? score : -kInfinity;
    });
  } else if (mask.data && mask.dtype == DType::kF32) {
    for_each_pair([&](float score, Row row, int key) {
      return add(score, static_cast<const float*>(mask.data)[place(row, key)]);
    });
  } else if (mask.data) {
    for_each_pair([&](float score, Row row, int key) {
      const uint32_t bits = static_cast<const uint16_t*>(mask.data)[place(row, key)];
      return add(score, mask.dtype == DType::kBF16 ? unpack<BF16>(bits).x : unpack<F16>(bits).x);
    });
  }
  if (problem.map.ids) {
    const int64_t* ids = problem.map.ids + int64_t{work.batch} * problem.params.queries;
    for_each_pair(
        [&](float score, Row row, int key) { return ids[row.token] == ids[key] ? score : -kInfinity; });
  }
}

// Registers cannot be indexed, so the tiles take turns at the front. Unrolled, this would dwarf the main
// loop.
template <class Work, int kTiles>
LANEWISE_DEVICE void hide_by_content(gpu::Accumulator (&scores)[kTiles], const Problem& problem,
                                     const Work& work, int line, int first_other) {
  LANEWISE_NO_UNROLL
  for (int turn = 0; turn < kTiles; ++turn) {
    gpu::Accumulator front = scores[0];
    hide_by_content(front, problem, work, gpu::unhoisted(line), first_other + 16 * turn);
    LANEWISE_UNROLL
    for (int tile = 1; tile < kTiles; ++tile) scores[tile - 1] = scores[tile];
    scores[kTiles - 1] = front;
  }
}

}  // namespace lanewise::attention
