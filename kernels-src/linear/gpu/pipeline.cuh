// The host side of the linear op, in steps that the MoE layer also uses.
#pragma once

#include <optional>

#include "linear/gpu/projection.cuh"

namespace lanewise::linear_gpu {

// Rows of 16-bit inputs. Row r reads input r / rows_per_input.
struct Inputs {
  const void* data;
  int64_t stride;
  int rows_per_input;
};

// Output o is the sum of `rows` consecutive rows, each times its weight when there are weights.
struct Combination {
  int rows;
  Floats weights;
  void* out;
  Residual residual = {};  // Only with weights.
};

// What a sort by expert writes.
struct SortedRows {
  int* count;  // Of the groups.
  int* rows;
  Group* groups;

  static SortedRows allocate(const gpu::Context& context, int rows, int64_t max_groups) {
    int* memory = context.scratch.allocate<int>(1 + rows + max_groups * sizeof(Group) / sizeof(int));
    return {memory, memory + 1, reinterpret_cast<Group*>(memory + 1 + rows)};
  }
};

// A chosen kernel, and the groups that it takes.
struct Launcher {
  int group_rows;
  int64_t max_groups;
  std::optional<TileShape> tiles;  // Only for a GEMM kernel, which alone has split-K.
  Launch launch;
  bool can_add_splits = false;
};

// Runs projections over one set of rows. It sorts them once, and again only if the group size changes.
class Pipeline {
 public:
  Pipeline(const gpu::Context& context, DType dtype, int rows, int rows_per_token, Indices ids, int experts)
      : context_(context),
        dtype_(dtype),
        rows_per_token_(rows_per_token),
        groups_{rows, 0, experts, 0, ids} {}

  // Spares the sort. The groups must be small enough for every kernel.
  void take_sorted(SortedRows sorted) { given_ = sorted; }

  Projection describe(const Weights& weights, bool backward, Floats bias, Inputs inputs) const;

  // For a gated projection that feeds the next. Where it can, it writes the order that the next one reads.
  void connect(Projection& gated, Projection& next) const;

  // Writes each row that has an expert to `out`, and leaves the others alone.
  Status project(const Projection& projection, void* out, DType out_dtype);

  Status project_and_combine(const Projection& projection, const Combination& combination);
  Status project_and_combine(Projection projection, const Launcher& launcher, const Combination& combination);

 private:
  Launcher launcher_for(const Projection& projection) const;
  static bool needs_input_order(const Projection& projection, const Launcher& launcher);
  Status launch(Projection projection, const Launcher& launcher, void* out, DType out_dtype);
  Status regroup(const Launcher& launcher);

  const gpu::Context& context_;
  DType dtype_;
  int rows_per_token_;
  Groups groups_;
  SortedRows given_{};
};

}  // namespace lanewise::linear_gpu
