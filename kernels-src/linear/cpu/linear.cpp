// Rows times weights on the CPU: groups rows by expert, shares the tiles among threads, and sums the results.
#include <algorithm>

#include "formats/half_blocks.h"
#include "formats/list.h"
#include "formats/tables.h"
#include "linear/cpu/extreme_scales.h"
#include "linear/cpu/product.h"

#define LANEWISE_SIMD_SOURCE "linear/cpu/product_simd.h"
#include "arch/cpu/for_each_isa.h"

namespace lanewise {
namespace cpu {

Matrices Matrices::forward(const Weights& w, DType dtype, Floats bias) {
  const Encoding dense = dtype == DType::kF32    ? Encoding::kF32
                         : dtype == DType::kBF16 ? Encoding::kBF16
                                                 : Encoding::kF16;
  Matrices matrices{dense, w.experts, w.k, w.n, !w.is_transposed, w.data, w.expert_stride, w.row_stride};
  matrices.bias = bias;
  if (w.format != WeightFormat::kDense) {
    matrices.encoding = w.format == WeightFormat::kMxfp4 ? Encoding::kMxfp4 : Encoding::kPlanar;
    matrices.planar = w.planar;
    matrices.scales = w.scales;
    matrices.scale_expert_stride = w.scale_expert_stride;
    matrices.scale_row_stride = w.scale_row_stride;
  }
  return matrices;
}

Matrices Matrices::backward(const Weights& weights, DType dtype) {
  Matrices matrices = forward(weights, dtype, {});
  std::swap(matrices.size_k, matrices.columns);
  matrices.is_k_major = !matrices.is_k_major;
  return matrices;
}

void multiply_tile(Isa isa, const Matrices& matrices, const Inputs& inputs, const Tile& tile,
                   ProductBuffers& buffers, TileSums& sums) {
  Matrices matrix = matrices;
  matrix.data += tile.expert * matrix.expert_stride;
  matrix.scales += tile.expert * matrix.scale_expert_stride;
  const void* rows[kMaxTileRows];
  for (int r = 0; r < tile.row_count; ++r)
    rows[r] = (inputs.values + tile.rows[r] / inputs.repeats * inputs.stride).data;
  LANEWISE_FOR_ISA(isa, multiply_matrix)(matrix, rows, inputs.values.dtype, tile, buffers, sums);

  if (!matrix.bias.data) return;
  const Floats bias = matrix.bias + (int64_t{tile.expert} * matrix.columns + tile.first_column);
  for (int r = 0; r < tile.row_count; ++r) add_row(isa, bias, 1.0f, tile.columns, sums[r]);
}

RowGroups::RowGroups(Indices ids, int rows, int experts) : experts_(rows), sorted_(rows) {
  std::vector<int> cursors(experts);
  for (int row = 0; row < rows; ++row) {
    const int64_t id = ids.data ? ids[row] : 0;
    experts_[row] = id >= 0 && id < experts ? static_cast<int>(id) : -1;
    if (experts_[row] >= 0) ++cursors[id];
  }
  for (int expert = 0, first = 0; expert < experts; ++expert) {
    const int count = std::exchange(cursors[expert], first);
    // Near-equal groups of whole register tiles: a small last one would read all the weights for little.
    const int size =
        count == 0 ? 0 : round_up(ceil_div(count, ceil_div(count, kMaxTileRows)), kMaxRegisterTileWidth);
    for (int done = 0; done < count; done += size)
      groups_.push_back({expert, first + done, lesser(size, count - done)});
    first += count;
  }
  for (int row = 0; row < rows; ++row) {
    if (experts_[row] >= 0) sorted_[cursors[experts_[row]]++] = row;
  }
}

// Wide tiles pack their rows less often, and narrow ones keep all the threads busy to the end.
int RowGroups::tile_width(int columns, int threads) const {
  constexpr int kTilesPerThread = 6;
  const int64_t grains = static_cast<int64_t>(groups_.size()) * ceil_div(columns, kColumnGrain);
  const int64_t each = threads == 1 ? grains : grains / (kTilesPerThread * threads);
  return kColumnGrain * static_cast<int>(clamped<int64_t>(each, 1, kMaxTileColumns / kColumnGrain));
}

void RowGroups::log_tiles(const char* op, int each_group) const {
  size_t small = 0;
  for (const Group& group : groups_) small += group.rows <= kMaxGemvRows;
  log_choice(op, "tiles gemv=%zu gemm=%zu", small * each_group, (groups_.size() - small) * each_group);
}

namespace {

struct Workspace {
  ProductBuffers buffers;
  TileSums sums;
};

// Writes each grouped row of the product to the same row of `out`.
void write_rows(const Context& context, const Matrices& matrices, const Inputs& inputs,
                const RowGroups& groups, DType dtype, void* out) {
  groups.for_each_tile<Workspace>(context, matrices.columns, [&](const Tile& tile, Workspace& workspace) {
    multiply_tile(context.isa, matrices, inputs, tile, workspace.buffers, workspace.sums);
    for (int r = 0; r < tile.row_count; ++r) {
      void* to = element_at(out, dtype, int64_t{tile.rows[r]} * matrices.columns + tile.first_column);
      narrow_row(context.isa, workspace.sums[r], tile.columns, dtype, to);
    }
  });
}

void sum_rows(Isa isa, const float* rows, int64_t columns, const RowGroups& groups, const Outputs& outputs,
              int64_t output) {
  constexpr int kChunk = 1024;
  for (int first = 0; first < columns; first += kChunk) {
    const int count = static_cast<int>(lesser<int64_t>(kChunk, columns - first));
    float sums[kChunk] = {};
    for (int64_t row = output * outputs.rows_each; row < (output + 1) * outputs.rows_each; ++row) {
      if (groups.expert_of(row) < 0) continue;
      const float factor = outputs.factors.data ? value_at(outputs.factors, row) : 1.0f;
      add_row(isa, {rows + row * columns + first}, factor, count, sums);
    }
    narrow_row(isa, sums, count, outputs.dtype,
               element_at(outputs.data, outputs.dtype, output * columns + first));
  }
}

}  // namespace

void multiply_rows(const Context& context, const Matrices& matrices, const Inputs& inputs,
                   const RowGroups& groups, const Outputs& outputs) {
  const int64_t columns = matrices.columns;
  if (outputs.rows_each == 1 && !outputs.factors.data) {
    write_rows(context, matrices, inputs, groups, outputs.dtype, outputs.data);
    for (int row = 0; row < outputs.count; ++row) {
      if (groups.expert_of(row) >= 0) continue;
      std::memset(element_at(outputs.data, outputs.dtype, row * columns), 0,
                  columns * size_of(outputs.dtype));
    }
    return;
  }
  float* rows = context.scratch.allocate<float>(columns * outputs.count * outputs.rows_each);
  write_rows(context, matrices, inputs, groups, DType::kF32, rows);
  context.parallel_for(outputs.count, grain_for(columns * outputs.rows_each),
                       [&](int64_t begin, int64_t end) {
                         for (int64_t output = begin; output < end; ++output)
                           sum_rows(context.isa, rows, columns, groups, outputs, output);
                       });
}

}  // namespace cpu

Status linear(const LinearParams& params, const cpu::Context& context) {
  const cpu::Matrices matrices = params.backward
                                     ? cpu::Matrices::backward(params.weights, params.dtype)
                                     : cpu::Matrices::forward(params.weights, params.dtype, params.bias);
  cpu::multiply_rows(
      context, matrices, {{params.x, params.dtype}, params.x_stride, params.rows_per_input},
      cpu::RowGroups(params.ids, params.rows, matrices.count),
      {params.dtype, params.out, params.rows / params.rows_per_output, params.rows_per_output});
  return {};
}

}  // namespace lanewise
