// A projection is one launch of a linear kernel: out[row] = weights[expert] x[row] + bias, optionally gated.
#pragma once

#include "formats/gpu.cuh"
#include "linear/activation.h"
#include "linear/gpu/groups.cuh"

namespace lanewise::linear_gpu {

struct Projection {
  DType dtype;
  Orientation orientation;
  Weights weights;
  int size_k, size_n;  // The lengths of an input row, and of an output row before gating.
  Floats bias;

  const uint16_t* x;
  int64_t x_stride;
  int rows_per_input;
  const float* input_steps;  // Only for int4 inputs: a scale for each 32 of a row.
  Groups groups;
  // Whether x is in the format's InputOrder already, and whether the gated outputs are to be.
  bool reads_in_order, writes_in_order;
  // The previous kernel is ours and wrote only x, so weights may be read before the PDL wait.
  bool follows_own_kernel;

  bool gated;  // Each pair of sums becomes one output.
  Activation activation;
  int splits;            // Split-K. Each split writes its own copy of out.
  bool adds_own_splits;  // A cluster sums the splits, into one copy. Only for a single group.
  void* out;             // [splits, rows, N or N / 2]
  DType out_dtype;

  LANEWISE_DEVICE int input_index(int row) const {
    return rows_per_input == 1 ? row : static_cast<uint32_t>(row) / rows_per_input;
  }

  // The epilogue takes outputs in pairs: a gate and its up, or else two neighbours. This says whether a
  // pair's two rows of weights are stored half of N apart.
  LANEWISE_DEVICE bool pairs_apart() const { return gated && !activation.interleaved; }

  // The index along N, in the stored weights, of one side of a pair.
  LANEWISE_DEVICE int stored_index(int pair, int side) const {
    return pairs_apart() ? pair + side * (size_n / 2) : 2 * pair + side;
  }

  // The same, for the pair whose output goes to this place.
  template <class Order>
  LANEWISE_DEVICE int stored_index_at(int place, int side) const {
    return stored_index(writes_in_order ? Order::source(place) : place, side);
  }
};

// Bias, activation, rounding and the store, for kPairs neighbouring pairs of outputs.
template <int kPairs, class Order = gpu::NaturalOrder>
class Epilogue {
 public:
  static constexpr int kSums = 2 * kPairs;

  LANEWISE_DEVICE Epilogue(const Projection& projection, int expert, int first_pair, int split)
      : projection_(projection),
        first_pair_(first_pair),
        first_row_(int64_t{split} * projection.groups.rows) {
    if (!projection.bias.data || split != 0) return;
    LANEWISE_UNROLL
    for (int i = 0; i < kSums; ++i) {
      if (2 * first_pair + i >= projection.size_n) continue;
      const int stored = projection.stored_index_at<Order>(first_pair + i / 2, i % 2);
      bias_[i] = gpu::load_float(projection.bias, int64_t{expert} * projection.size_n + stored);
    }
  }

  // A negative row is skipped. Writing several rows at once overlaps their latencies.
  template <int kRows>
  LANEWISE_DEVICE void write(const int (&rows)[kRows], float (&sums)[kRows][kSums]) const {
    const Projection& p = projection_;
    const int first = 2 * first_pair_;
    if (first >= p.size_n) return;
    LANEWISE_UNROLL
    for (int i = 0; i < kRows * kSums; ++i) sums[i / kSums][i % kSums] += bias_[i % kSums];
    const auto for_each_row = [&](auto store) {
      LANEWISE_UNROLL
      for (int r = 0; r < kRows; ++r) {
        if (rows[r] >= 0) store((first_row_ + rows[r]) * p.size_n + first, r);
      }
    };
    const auto store_whole = [&](const auto& values, int sums_in_output) {
      const auto store_as = [&](DType dtype) {
        for_each_row([&](uint64_t start, int r) {
          gpu::store_floats(p.out, dtype, start / sums_in_output, values[r]);
        });
      };
      // Branch on the dtype once, outside the loop, so that the stores issue back to back.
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
    } else if (p.size_n % kSums == 0) {
      store_whole(sums, 1);
    } else {
      for_each_row([&](int64_t start, int r) {
        LANEWISE_UNROLL
        for (int i = 0; i < kSums; ++i) {
          if (first + i < p.size_n) gpu::store_float(p.out, p.out_dtype, start + i, sums[r][i]);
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

Status launch_gemv(const Projection& projection, const gpu::Context& context);
Launch gemm_launch(const Projection& projection, Kernel kernel);
Launch hopper_gemm_launch(const Projection& projection, Kernel kernel);

}  // namespace lanewise::linear_gpu
