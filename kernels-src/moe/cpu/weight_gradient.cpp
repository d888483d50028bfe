// The gradient of experts' weights on the CPU: for each expert, a product whose K runs over that expert's
// slots.
#include <algorithm>
#include <cstring>
#include <numeric>

#include "linear/cpu/product.h"
#include "moe/params.h"

namespace lanewise {
namespace cpu {
namespace {

// One expert's slots, in order, and the two sides of its product.
struct Operands {
  std::vector<int> slots;
  void* grads;   // [n, stride()]: transposed, and padded with zeros.
  void* inputs;  // [slots, k]

  int count() const { return static_cast<int>(slots.size()); }
  int64_t stride() const { return round_up(count(), 8); }
};

template <class Element>
void gather(const WeightGradientParams& params, const Operands& expert) {
  const auto row_of = [&](const SlotRows& rows, int i) {
    return static_cast<const Element*>(rows.data) + expert.slots[i] / rows.slots_per_row * rows.stride;
  };
  const int64_t n = params.grad.features, k = params.x.features, stride = expert.stride();
  for (int i = 0; i < expert.count(); ++i)
    std::copy_n(row_of(params.x, i), k, static_cast<Element*>(expert.inputs) + i * k);

  constexpr int kBand = 32;  // So that the rows being written stay in L1.
  for (int64_t first = 0; first < n; first += kBand) {
    for (int i = 0; i < stride; ++i) {
      const Element* from = i < expert.count() ? row_of(params.grad, i) : nullptr;
      for (int64_t row = first; row < lesser(first + kBand, n); ++row)
        static_cast<Element*>(expert.grads)[row * stride + i] = from ? from[row] : 0;
    }
  }
}

std::vector<Operands> operands_by_expert(const WeightGradientParams& params, const Context& context) {
  std::vector<Operands> experts(params.experts);
  for (int slot = 0; slot < params.slots; ++slot) {
    if (const int64_t id = params.ids[slot]; id >= 0 && id < params.experts)
      experts[id].slots.push_back(slot);
  }
  const int64_t n = params.grad.features, k = params.x.features;
  int64_t padded = 0;
  for (const Operands& expert : experts) padded += expert.stride();
  void* next = context.scratch.allocate<char>(padded * (n + k) * size_of(params.dtype));
  for (Operands& expert : experts) {
    expert.grads = next;
    expert.inputs = element_at(next, params.dtype, expert.stride() * n);
    next = element_at(next, params.dtype, expert.stride() * (n + k));
  }
  const auto gather_one = params.dtype == DType::kF32 ? gather<uint32_t> : gather<uint16_t>;
  for_each_task(context, params.experts,
                [&](int64_t expert, int64_t) { gather_one(params, experts[expert]); });
  return experts;
}

struct Workspace {
  ProductBuffers buffers;
  TileSums sums;
};

void write_tile(const WeightGradientParams& params, Isa isa, const Operands& expert, const Tile& tile,
                Workspace& workspace, void* matrix) {
  const DType dtype = params.dtype;
  const int k = params.x.features;
  if (expert.count() > 0) {
    Weights inputs{};
    inputs.experts = 1;
    inputs.n = expert.count();
    inputs.k = k;
    inputs.data = static_cast<const uint8_t*>(expert.inputs);
    inputs.row_stride = int64_t{k} * size_of(dtype);
    multiply_tile(isa, Matrices::backward(inputs, dtype), {{expert.grads, dtype}, expert.stride(), 1}, tile,
                  workspace.buffers, workspace.sums);
  }
  for (int r = 0; r < tile.row_count; ++r) {
    void* to = element_at(matrix, dtype, int64_t{tile.rows[r]} * k + tile.first_column);
    if (expert.count() > 0) {
      narrow_row(isa, workspace.sums[r], tile.columns, dtype, to);
    } else {
      std::memset(to, 0, tile.columns * size_of(dtype));
    }
  }
}

}  // namespace
}  // namespace cpu

Status weight_gradient(const WeightGradientParams& params, const cpu::Context& context) {
  using namespace cpu;
  const std::vector<Operands> experts = operands_by_expert(params, context);
  const int n = params.grad.features, k = params.x.features;
  std::vector<int> rows(n);
  std::iota(rows.begin(), rows.end(), 0);
  const int64_t across = ceil_div(k, kMaxTileColumns), down = ceil_div(n, kMaxTileRows);
  for_each_task_with<Workspace>(context, params.experts * down * across,
                                [&](int64_t task, Workspace& workspace) {
                                  const int64_t expert = task / across / down;
                                  const int row = static_cast<int>(task / across % down) * kMaxTileRows;
                                  const int column = static_cast<int>(task % across) * kMaxTileColumns;
                                  const Tile tile{0, &rows[row], lesser(kMaxTileRows, n - row), column,
                                                  lesser(kMaxTileColumns, k - column)};
                                  write_tile(params, context.isa, experts[expert], tile, workspace,
                                             element_at(params.out, params.dtype, expert * n * k));
                                });
  return {};
}

}  // namespace lanewise
