// A projection is one launch of a linear kernel: out[row] = weights[expert] x[row] + bias, optionally gated.
#pragma once

#include "linear/activation.h"
#include "linear/groups.cuh"

namespace lanewise::linear_gpu {

struct Projection {
  DType dtype;
  Layout layout;
  Weights weights;
  int depth, width;  // The lengths of an input and of its sums.
  Floats bias;

  const uint16_t* x;
  int64_t x_stride;
  int rows_per_input;
  const float* input_steps;  // Only for inputs rounded to int4: one for each 32 of a row.
  Groups groups;
  // The kernel before this one is ours, and wrote only x, so the weights may be read before it ends.
  bool follows_own_kernel;

  bool gated;  // Each pair of sums becomes one output.
  Activation activation;
  int splits;            // Of the depth. Each writes its own copy of out.
  bool adds_own_splits;  // There is then just one copy. Only for a single group.
  void* out;             // [splits, rows, width or width / 2]
  DType out_dtype;

  LANEWISE_DEVICE int input_index(int row) const {
    return rows_per_input == 1 ? row : static_cast<uint32_t>(row) / rows_per_input;
  }

  // Sums are finished in pairs: a gate and its up, or else two neighbours.
  LANEWISE_DEVICE bool pairs_apart() const { return gated && !activation.interleaved; }

  LANEWISE_DEVICE int stored_index(int pair, int side) const {
    return pairs_apart() ? pair + side * (width / 2) : 2 * pair + side;
  }
};

// Finishes kPairs neighbouring pairs for the rows of a group: bias, activation, rounding and the store.
template <int kPairs>
class PairWriter {
 public:
  static constexpr int kSums = 2 * kPairs;

  LANEWISE_DEVICE PairWriter(const Projection& projection, int expert, int first_pair, int split)
      : projection_(projection),
        first_pair_(first_pair),
        first_row_(int64_t{split} * projection.groups.rows) {
    if (!projection.bias.data || split != 0) return;
    LANEWISE_UNROLL
    for (int i = 0; i < kSums; ++i) {
      if (2 * first_pair + i >= projection.width) continue;
      bias_[i] = gpu::load_float(projection.bias, int64_t{expert} * projection.width +
                                                      projection.stored_index(first_pair + i / 2, i % 2));
    }
  }

  // A negative row is left out. Several at once hide each other's latency.
  template <int kRows>
  LANEWISE_DEVICE void write(const int (&rows)[kRows], float (&sums)[kRows][kSums]) const {
    const Projection& p = projection_;
    const int first = 2 * first_pair_;
    if (first >= p.width) return;
    LANEWISE_UNROLL
    for (int i = 0; i < kRows * kSums; ++i) sums[i / kSums][i % kSums] += bias_[i % kSums];
    const auto for_each_row = [&](auto store) {
      LANEWISE_UNROLL
      for (int r = 0; r < kRows; ++r) {
        if (rows[r] >= 0) store((first_row_ + rows[r]) * p.width + first, r);
      }
    };
    const auto store_whole = [&](const auto& values, int sums_in_output) {
      const auto store_as = [&](DType dtype) {
        for_each_row([&](uint64_t start, int r) {
          gpu::store_floats(p.out, dtype, start / sums_in_output, values[r]);
        });
      };
      // With the type a constant, no branch separates the stores.
      if (p.out_dtype == DType::kF32) return store_as(DType::kF32);
      p.out_dtype == DType::kBF16 ? store_as(DType::kBF16) : store_as(DType::kF16);
    };
    if (p.gated) {
      float hidden[kRows][kPairs];
      LANEWISE_UNROLL
      for (int i = 0; i < kRows * kPairs; ++i) {
        const float* pair = sums[i / kPairs] + i % kPairs * 2;
        hidden[i / kPairs][i % kPairs] = p.activation(pair[0], pair[1]);
      }
      store_whole(hidden, 2);
    } else if (p.width % kSums == 0) {
      store_whole(sums, 1);
    } else {
      for_each_row([&](int64_t start, int r) {
        LANEWISE_UNROLL
        for (int i = 0; i < kSums; ++i) {
          if (first + i < p.width) gpu::store_float(p.out, p.out_dtype, start + i, sums[r][i]);
        }
      });
    }
  }

 private:
  const Projection& projection_;
  int first_pair_;
  int64_t first_row_;
  float bias_[kSums] = {};
};

using Launch = Status (*)(const Projection& projection, const gpu::Context& context);

Status launch_stream(const Projection& projection, const gpu::Context& context);
Launch tiled_launch(DType dtype, Layout layout, Kernel kernel);
Launch hopper_tiled_launch(Layout layout, Kernel kernel);

}  // namespace lanewise::linear_gpu
