// A warp's part of the plain backward kernels: two tiles of 16 rows or keys, by a step of the other side.
#pragma once

#include "attention/dense/gpu/backward_problem.cuh"

namespace lanewise::attention {

inline constexpr int kWarpOwned = 32;

// The fragments of a warp's two tiles. Each tile's first kHeld stay in registers.
template <class Tile, int kHeld = 0>
class OwnFragments {
 public:
  // With the row in the base, all else in a fragment's address is a constant.
  LANEWISE_DEVICE OwnFragments(Tile tile, int tile_row)
      : tile_{{tile.base + tile_row * Tile::kPanelVectors * gpu::kVectorBytes}} {
    LANEWISE_UNROLL
    for (int i = 0; i < 2 * kHeld; ++i) held_[i % 2][i / 2] = load(i % 2, i / 2);
  }

  // Of tile r, at the channels from 16 c.
  LANEWISE_DEVICE gpu::FragmentA operator()(int r, int c) const {
    return c < kHeld ? held_[r][c] : load(r, c);
  }

 private:
  LANEWISE_DEVICE gpu::FragmentA load(int r, int c) const {
    return tile_.template load<gpu::FragmentA>(16 * r, 16 * c);
  }

  Tile tile_;
  gpu::FragmentA held_[2][greater(kHeld, 1)];
};

// BlockWork::visible for each owned row or key, kept in shared memory. A tile that spans two documents needs
// it in every step.
template <uint32_t kOffset>
struct StagedWindows {
  LANEWISE_DEVICE static Range& visible(int tile_row) { return gpu::shared_at<Range>(kOffset)[tile_row]; }

  // BlockWork::is_edge, for the warp's own rows or keys alone.
  LANEWISE_DEVICE static bool is_edge(int tile_row, int first_other, int count) {
    const Range own = visible(tile_row + gpu::lane_id());
    return gpu::any_lane(first_other < own.begin || first_other + count > own.end);
  }
};

// A lane's score (r, j, i) is its value i for the warp's tile r and the step's tile j.
template <class T, int kChannels, int kStreamed>
struct PlainProducts {
  static constexpr int kChannelTiles = kChannels / 16, kTiles = kStreamed / 16;
  using Scores = gpu::Accumulator[2][kTiles];
  using Sums = gpu::Accumulator[2][kChannelTiles];

  // Replaces each score by change(score, r, j, i).
  template <class Change>
  LANEWISE_DEVICE static void change_each(Scores& scores, Change change) {
    LANEWISE_UNROLL
    for (int r = 0; r < 2; ++r)
      for_each_value(scores[r], [&](float score, int j, int i) { return change(score, r, j, i); });
  }

  // scores += own . other
  template <class Own, class Other>
  LANEWISE_DEVICE static void multiply(Scores& scores, const Own& own, Other other) {
    using namespace gpu;
    const KMajorTile<kStreamed, kChannels> rows{{other.base}};
    LANEWISE_UNROLL
    for (int c = 0; c < kChannelTiles; ++c) {
      const FragmentA lhs[2] = {own(0, c), own(1, c)};
      LANEWISE_UNROLL
      for (int j = 0; j < kTiles; ++j) {
        const FragmentB rhs = rows.template load<FragmentB>(16 * j, 16 * c);
        LANEWISE_UNROLL
        for (int r = 0; r < 2; ++r) multiply_add<T>(scores[r][j], lhs[r], rhs);
      }
    }
  }

  // sums += factors . other, where factors(r, j) gives a tile of P or dS.
  template <class Factors, class Other>
  LANEWISE_DEVICE static void accumulate(Sums& sums, Factors factors, Other other) {
    using namespace gpu;
    LANEWISE_UNROLL
    for (int j = 0; j < kTiles; ++j) {
      const FragmentA lhs[2] = {to_fragment_a<T>(factors(0, j)), to_fragment_a<T>(factors(1, j))};
      LANEWISE_UNROLL
      for (int c = 0; c < kChannelTiles; ++c) {
        const FragmentB rhs = other.columns().template load<FragmentB>(16 * c, 16 * j);
        LANEWISE_UNROLL
        for (int r = 0; r < 2; ++r) multiply_add<T>(sums[r][c], lhs[r], rhs);
      }
    }
  }

  // Turns S into P. lse_at(r, j, i) is RowTerms::lse for a score.
  template <class Windows, class Work, class LseAt>
  LANEWISE_DEVICE static void exponentiate(Scores& scores, const BackwardProblem& problem, const Work& work,
                                           int tile_row, int first_other, bool is_edge, bool has_shifts,
                                           LseAt lse_at) {
    if (is_edge) {
      LANEWISE_UNROLL
      for (int r = 0; r < 2; ++r) mask_by_position(scores[r], Windows{}, tile_row + 16 * r, first_other);
    }
    if (has_shifts) {
      LANEWISE_UNROLL
      for (int r = 0; r < 2; ++r) {
        subtract_shifts(scores[r], problem, work, gpu::opaque(tile_row) + 16 * r, first_other,
                        [&](int j, int i) { return lse_at(r, j, i); });
      }
    }
    change_each(scores, [&](float score, int r, int j, int i) {
      return gpu::fast_exp2(fmaf(score, problem.scale.factor, -lse_at(r, j, i)));
    });
  }

  // The dO of a row that sees no key may be NaN, as may the V of a key that no row sees. A P of 0 does not
  // cancel that, but it spoils only that row's or key's own sums.
  template <class Windows, class Work>
  LANEWISE_DEVICE static void write(Sums& sums, bool is_values, const BackwardProblem& problem,
                                    const Work& work, int tile_row) {
    using gpu::Accumulator;
    LANEWISE_UNROLL
    for (int r = 0; r < 2; ++r) {
      const int first = tile_row + 16 * r;
      for_each_value(sums[r], [&](float sum, int, int i) {
        return Windows::visible(first + Accumulator::row(Accumulator::slot_of(i))).size() > 0 ? sum : 0.0f;
      });
      write_gradient<T>(sums[r], is_values, problem, work, first);
    }
  }
};

}  // namespace lanewise::attention
