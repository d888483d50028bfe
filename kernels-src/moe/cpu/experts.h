// The expert layer on the CPU. The activation runs on each tile of gate_up's product while it is in cache.
#pragma once

#include <algorithm>
#include <numeric>

#include "linear/cpu/product.h"
#include "moe/params.h"

namespace lanewise::cpu {

class ExpertLayer {
 public:
  ExpertLayer(const ExpertsParams& params, const Context& context)
      : params_(params),
        context_(context),
        slots_(params.tokens * params.top_k),
        hidden_(params.down.n),
        inner_(params.down.k),
        inner_dtype_(params.dtype == DType::kBF16 ? DType::kBF16 : DType::kF32),
        gate_up_(Matrices::forward(params.gate_up, params.dtype, params.gate_up_bias)),
        groups_(params.ids, slots_, params.down.experts) {}

  void forward() const {
    void* activations = allocate_rows(inner_);
    groups_.for_each_tile<Workspace>(context_, inner_, [&](const Tile& tile, Workspace& workspace) {
      multiply_gate_up(tile, workspace);
      for (int r = 0; r < tile.row_count; ++r) {
        float* gates = workspace.gates[r];
        for (int j = 0; j < tile.columns; ++j) gates[j] = params_.activation(gates[j], workspace.ups[r][j]);
        write(gates, tile.columns, {activations, inner_dtype_},
              int64_t{tile.rows[r]} * inner_ + tile.first_column);
      }
    });
    multiply_rows(context_, Matrices::forward(params_.down, params_.dtype, params_.down_bias),
                  {{activations, inner_dtype_}, inner_, 1}, groups_,
                  {params_.dtype, params_.out, params_.tokens, params_.top_k, params_.weights});
  }

  // The routing weights are applied last, since their own gradient needs the unweighted values.
  void backward(const ExpertsBackwardParams& pass) const {
    const Matrices down = Matrices::backward(params_.down, params_.dtype);
    const Inputs grads{{pass.grad_out, params_.dtype}, hidden_, params_.top_k};
    void* grad_gate_up = allocate_rows(2 * inner_);
    // A routing weight's gradient is summed in fixed shares, so the tile width does not change its bits.
    const int64_t shares_each = ceil_div(inner_, kColumnGrain);
    float* shares = context_.scratch.allocate<float>(slots_ * shares_each);

    groups_.for_each_tile<BackwardWorkspace>(
        context_, inner_, [&](const Tile& tile, BackwardWorkspace& workspace) {
          multiply_gate_up(tile, workspace);
          multiply_tile(context_.isa, down, grads, tile, workspace.buffers, workspace.grads);
          for (int r = 0; r < tile.row_count; ++r) {
            float* share = shares + tile.rows[r] * shares_each + tile.first_column / kColumnGrain;
            float *gates = workspace.gates[r], *ups = workspace.ups[r], activations[kMaxTileColumns];
            differentiate(workspace.grads[r], tile.columns, gates, ups, activations, share);
            write_gate_up(gates, ups, tile, tile.rows[r], {grad_gate_up, inner_dtype_});
            if (pass.hidden) write_weighted(gates, ups, activations, tile, tile.rows[r], pass);
          }
        });
    multiply_rows(context_, Matrices::backward(params_.gate_up, params_.dtype),
                  {{grad_gate_up, inner_dtype_}, 2 * inner_, 1}, groups_,
                  {params_.dtype, pass.grad_x, params_.tokens, params_.top_k, params_.weights});

    context_.parallel_for(slots_, grain_for(hidden_), [&](int64_t begin, int64_t end) {
      for (int64_t slot = begin; slot < end; ++slot) {
        const int expert = groups_.expert_of(slot);
        float sum = 0;
        for (int i = 0; expert >= 0 && i < shares_each; ++i) sum += shares[slot * shares_each + i];
        if (expert >= 0 && params_.down_bias.data) {
          sum += dot(grads.values + slot / params_.top_k * hidden_,
                     params_.down_bias + int64_t{expert} * hidden_);
        }
        pass.grad_weights[slot] = sum;
      }
    });
  }

 private:
  struct Workspace {
    ProductBuffers buffers;
    TileSums gates, ups;
  };

  struct BackwardWorkspace : Workspace {
    TileSums grads;
  };

  struct Rows {
    void* data;
    DType dtype;
  };

  void* allocate_rows(int64_t length) const {
    return context_.scratch.allocate<char>(slots_ * length * size_of(inner_dtype_));
  }

  void write(const float* values, int count, Rows rows, int64_t at) const {
    narrow_row(context_.isa, values, count, rows.dtype, element_at(rows.data, rows.dtype, at));
  }

  // Fills the gates and ups of a tile of inner columns.
  void multiply_gate_up(const Tile& tile, Workspace& workspace) const {
    const Inputs x{{params_.x, params_.dtype}, params_.x_stride, params_.top_k};
    const bool interleaved = params_.activation.interleaved;
    Tile half = tile;
    half.first_column = interleaved ? 2 * tile.first_column : tile.first_column;
    multiply_tile(context_.isa, gate_up_, x, half, workspace.buffers, workspace.gates);
    half.first_column += interleaved ? tile.columns : inner_;
    multiply_tile(context_.isa, gate_up_, x, half, workspace.buffers, workspace.ups);

    for (int r = 0; interleaved && r < tile.row_count; ++r) {
      float both[2 * kMaxTileColumns];
      std::copy_n(workspace.ups[r], tile.columns, std::copy_n(workspace.gates[r], tile.columns, both));
      for (int j = 0; j < tile.columns; ++j) {
        workspace.gates[r][j] = both[2 * j];
        workspace.ups[r][j] = both[2 * j + 1];
      }
    }
  }

  // Turns gates and ups into their gradients, and sums grads * activations in shares of kColumnGrain.
  void differentiate(const float* grads, int count, float* gates, float* ups, float* activations,
                     float* shares) const {
    for (int first = 0; first < count; first += kColumnGrain) {
      float share = 0;
      for (int j = first; j < lesser(first + kColumnGrain, count); ++j) {
        activations[j] = params_.activation(gates[j], ups[j]);
        const Activation::Slopes slopes = params_.activation.slopes(gates[j], ups[j]);
        share += grads[j] * activations[j];
        gates[j] = grads[j] * slopes.gate;
        ups[j] = grads[j] * slopes.up;
      }
      shares[first / kColumnGrain] = share;
    }
  }

  // Writes one slot's part of a tile in the order of gate_up's rows.
  void write_gate_up(const float* gates, const float* ups, const Tile& tile, int64_t slot, Rows rows) const {
    const int64_t row = slot * 2 * inner_;
    if (params_.activation.interleaved) {
      float both[2 * kMaxTileColumns];
      for (int j = 0; j < tile.columns; ++j) {
        both[2 * j] = gates[j];
        both[2 * j + 1] = ups[j];
      }
      write(both, 2 * tile.columns, rows, row + 2 * tile.first_column);
    } else {
      write(gates, tile.columns, rows, row + tile.first_column);
      write(ups, tile.columns, rows, row + inner_ + tile.first_column);
    }
  }

  // Writes one slot's part of what the gradients of gate_up and down are made from.
  void write_weighted(float* gates, float* ups, float* activations, const Tile& tile, int64_t slot,
                      const ExpertsBackwardParams& pass) const {
    const float weight = value_at(params_.weights, slot);
    for (float* values : {gates, ups, activations}) {
      for (int j = 0; j < tile.columns; ++j) values[j] *= weight;
    }
    write_gate_up(gates, ups, tile, slot, {pass.grad_gate_up, params_.dtype});
    write(activations, tile.columns, {pass.hidden, params_.dtype}, slot * inner_ + tile.first_column);
  }

  // Of two rows of `hidden` values.
  float dot(Floats a, Floats b) const {
    constexpr int kChunk = 128;
    float sum = 0, a_values[kChunk], b_values[kChunk];
    for (int first = 0; first < hidden_; first += kChunk) {
      const int count = lesser(kChunk, hidden_ - first);
      widen_row(context_.isa, a + first, count, a_values);
      widen_row(context_.isa, b + first, count, b_values);
      sum += std::inner_product(a_values, a_values + count, b_values, 0.0f);
    }
    return sum;
  }

  const ExpertsParams& params_;
  const Context& context_;
  int slots_, hidden_, inner_;
  DType inner_dtype_;  // Between the two matrices. f16 would gain no speed, and could overflow.
  Matrices gate_up_;
  RowGroups groups_;
};

}  // namespace lanewise::cpu
