// The recurrent form: a head's state in f32 registers, advanced a token at a time.
//
// A warp holds 32 rows (key channels) by 32 columns (value channels). The warps that share columns form a
// strip, and strips are independent.
//
//                 columns 0-3     4-7    ...    28-31
//     rows  0-7      lane 0      lane 1         lane 7
//     rows  8-15     lane 8      lane 9         lane 15
//     ...
//     rows 24-31     lane 24     lane 25        lane 31
#pragma once

#include "arch/values.cuh"
#include "delta_rule/params.h"

namespace lanewise::delta_rule {

using namespace gpu;

using F32x4 = AlignedArray<float, 4>;

inline constexpr int kTileSide = 32;

struct Token {
  F32x8 q, k;  // The lane's rows of them, and zeros past the key size.
  F32x4 v;     // The lane's columns.
  float decay, beta;
};

class StateTile {
  // Sums over rows. The new state's product with q follows from the old one's, so a token needs one exchange.
  struct Sums {
    F32x4 k_state, q_state;
    F32x4 dots;  // k.k, q.q and q.k
  };

  static constexpr int kRows = 8, kColumns = 4, kAcross = kTileSide / kColumns;

 public:
  // The shared memory that `advance` needs for each warp: two tokens' sums, so that one barrier is enough.
  static constexpr int kWarpBytes = 2 * kAcross * sizeof(Sums);

  const int row, column;  // The lane's first.

  // The strip has `strip_warps` consecutive warps, of which this is number `place`.
  LANEWISE_DEVICE StateTile(const DeltaShape& shape, int first_column, int strip_warps, int place)
      : row(place * kTileSide + lane_id() / kAcross * kRows),
        column(first_column + lane_id() % kAcross * kColumns),
        shape_(shape),
        strip_warps_(strip_warps),
        place_(place) {}

  LANEWISE_DEVICE bool has_rows() const { return row < shape_.key_size; }
  LANEWISE_DEVICE bool has_columns() const { return column < shape_.value_size; }

  // Each lane takes the cache line of one row.
  LANEWISE_DEVICE void prefetch_from(const float* head) const {
    const int skipped = lane_id() % kAcross;
    if (has_rows() && has_columns()) prefetch(head + own() + skipped * shape_.value_size);
  }

  // A null state is zeros.
  LANEWISE_DEVICE void load(const float* head) {
    LANEWISE_UNROLL
    for (F32x4& each : rows_) each = {};
    if (!head || !has_rows() || !has_columns()) return;
    const float* from = opaque(head + own());
    LANEWISE_UNROLL
    for (int i = 0; i < kRows; ++i)
      rows_[i] = bit_cast<F32x4>(load_global<Vector16>(from + i * shape_.value_size));
  }

  LANEWISE_DEVICE void store(float* head) const {
    if (!has_rows() || !has_columns()) return;
    float* to = head + own();
    LANEWISE_UNROLL
    for (int i = 0; i < kRows; ++i) store_global(to + i * shape_.value_size, bit_cast<Vector16>(rows_[i]));
  }

  // Gives the output's columns to every lane. It has a barrier, and uses the start of shared memory.
  LANEWISE_DEVICE F32x4 advance(const Token& token, int step, bool normalizes, float scale) {
    Sums sums{{}, {}, {{dot(token.k, token.k), dot(token.q, token.q), dot(token.q, token.k)}}};
    LANEWISE_UNROLL
    for (int i = 0; i < kRows; ++i) {
      add_times(sums.k_state, token.k.values[i], rows_[i]);
      add_times(sums.q_state, token.q.values[i], rows_[i]);
    }
    sum_over_strip(sums, step);

    const float k_factor = normalizes ? rsqrtf(sums.dots.values[0] + kL2NormEpsilon) : 1.0f;
    const float q_factor = normalizes ? scale * rsqrtf(sums.dots.values[1] + kL2NormEpsilon) : scale;
    F32x4 out;
    LANEWISE_UNROLL
    for (int j = 0; j < kColumns; ++j) {
      const float predicted = token.decay * k_factor * sums.k_state.values[j];
      const float update = token.beta * k_factor * (token.v.values[j] - predicted);
      out.values[j] = q_factor * fmaf(sums.dots.values[2], update, token.decay * sums.q_state.values[j]);
      LANEWISE_UNROLL
      for (int i = 0; i < kRows; ++i)
        rows_[i].values[j] = fmaf(token.k.values[i], update, token.decay * rows_[i].values[j]);
    }
    return out;
  }

 private:
  LANEWISE_DEVICE int own() const { return row * shape_.value_size + column; }

  LANEWISE_DEVICE static void add_times(F32x4& sums, float factor, const F32x4& terms) {
    LANEWISE_UNROLL
    for (int j = 0; j < kColumns; ++j) sums.values[j] = fmaf(factor, terms.values[j], sums.values[j]);
  }

  LANEWISE_DEVICE static float sum_down(float value) {
    value += shuffle_xor<kAcross>(value);
    return value + shuffle_xor<2 * kAcross>(value);
  }

  LANEWISE_DEVICE void sum_over_strip(Sums& sums, int step) const {
    LANEWISE_UNROLL
    for (int j = 0; j < kColumns; ++j) {
      sums.k_state.values[j] = sum_down(sums.k_state.values[j]);
      sums.q_state.values[j] = sum_down(sums.q_state.values[j]);
      if (j < 3) sums.dots.values[j] = sum_down(sums.dots.values[j]);
    }
    const auto of_warp = [&](int place) -> Sums& {
      return shared_at<Sums>((warp_id() - place_ + place) *
                             kWarpBytes)[(step & 1) * kAcross + lane_id() % kAcross];
    };
    if (lane_id() < kAcross) of_warp(place_) = sums;
    sync_block();
    sums = of_warp(0);
    LANEWISE_NO_UNROLL
    for (int place = 1; place < strip_warps_; ++place) {
      const Sums part = of_warp(place);
      add_times(sums.k_state, 1.0f, part.k_state);
      add_times(sums.q_state, 1.0f, part.q_state);
      add_times(sums.dots, 1.0f, part.dots);
    }
  }

  const DeltaShape& shape_;
  const int strip_warps_, place_;
  F32x4 rows_[kRows];
};

}  // namespace lanewise::delta_rule
