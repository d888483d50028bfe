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
  // The kernel before this one is ours, and wrote only x. So the weights can be read before it ends.
  bool follows_own_kernel;

  bool gated;  // Each pair of sums becomes one output.
  Activation activation;
  int splits;  // Of the depth. Each writes its own copy of out.
  void* out;   // [splits, rows, width or width / 2]
  DType out_dtype;

  LANEWISE_DEVICE const uint16_t* input(int row) const {
    return x + static_cast<uint32_t>(row) / static_cast<uint32_t>(rows_per_input) * x_stride;
  }

  // Kernels work on 16 sums at a time, which must hold whole pairs. Where the gates are stored apart from the
  // ups, those 16 are eight gates and then their ups.
  LANEWISE_DEVICE bool pairs_apart() const { return gated && !activation.interleaved; }

  // Where the weights of the kernel's sum `index` are stored.
  LANEWISE_DEVICE int stored_index(int index) const {
    return pairs_apart() ? index / 16 * 8 + index % 8 + (index & 8 ? width / 2 : 0) : index;
  }
};

// Finishes one pair of sums for each row of a group: bias, activation, rounding and the store.
class PairWriter {
 public:
  int first, second;  // The kernel's indices of the two sums.

  LANEWISE_DEVICE PairWriter(const Projection& projection, int expert, int pair, int split)
      : first(projection.pairs_apart() ? pair / 8 * 16 + pair % 8 : 2 * pair),
        second(first + (projection.pairs_apart() ? 8 : 1)),
        projection_(projection),
        pair_(pair),
        first_row_(int64_t{split} * projection.groups.rows),
        first_bias_(split == 0 ? bias(expert, first) : 0.0f),
        second_bias_(split == 0 ? bias(expert, second) : 0.0f) {}

  // Calls body(store), where store(wanted, row, first_sum, second_sum) writes one pair. The kind of store is
  // chosen here, outside the body's loop.
  template <class Body>
  LANEWISE_DEVICE void with_store(Body body) const {
    const Projection& p = projection_;
    const auto with = [&](auto write) {
      body([&](bool wanted, int row, float first_sum, float second_sum) {
        if (wanted && first < p.width)
          write((first_row_ + row) * p.width, first_sum + first_bias_, second_sum + second_bias_);
      });
    };
    if (p.gated) {
      with([&](int64_t start, float gate, float up) {
        gpu::store_float(p.out, p.out_dtype, start / 2 + pair_, p.activation(gate, up));
      });
    } else if (p.width % 2 == 0) {
      with([&](int64_t start, float a, float b) {
        gpu::store_floats(p.out, p.out_dtype, start + first, a, b);
      });
    } else {
      with([&](int64_t start, float a, float b) {
        gpu::store_float(p.out, p.out_dtype, start + first, a);
        if (second < p.width) gpu::store_float(p.out, p.out_dtype, start + second, b);
      });
    }
  }

 private:
  LANEWISE_DEVICE float bias(int expert, int index) const {
    const Projection& p = projection_;
    if (!p.bias.data || index >= p.width) return 0.0f;
    return gpu::load_float(p.bias, int64_t{expert} * p.width + p.stored_index(index));
  }

  const Projection& projection_;
  int pair_;
  int64_t first_row_;
  float first_bias_, second_bias_;
};

using Launch = Status (*)(const Projection& projection, const gpu::Context& context);

Status launch_stream(const Projection& projection, const gpu::Context& context);
Launch tiled_launch(DType dtype, Layout layout, Kernel kernel);
Launch hopper_tiled_launch(Layout layout, Kernel kernel);

}  // namespace lanewise::linear_gpu
