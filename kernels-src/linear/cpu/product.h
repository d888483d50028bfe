// The CPU's matrix product, one tile of outputs at a time. Every op with weights is a loop over such tiles.
#pragma once

#include <vector>

#include "arch/cpu/panels.h"
#include "arch/cpu/rows.h"
#include "arch/cpu/tasks.h"
#include "linear/params.h"

namespace lanewise::cpu {

// A tile's sums and its packed rows fit in a 1 MiB L2 together.
inline constexpr int kMaxTileRows = 256;
inline constexpr int kMaxTileColumns = 384;
inline constexpr int kPackedRowWords = 1 << 16;
// Tiles start on a multiple of this: whole four-bit blocks, and whole register tiles.
inline constexpr int kColumnGrain = 96;
// A tile of more rows goes to the GEMM.
inline constexpr int kMaxGemvRows = 8;

enum class Encoding { kF32, kBF16, kF16, kMxfp4, kPlanar };

// A stack of matrices that each take `size_k` inputs to `columns` outputs, which is N.
struct Matrices {
  Encoding encoding;
  int count, size_k, columns;
  bool is_k_major;  // A stored row runs along K. Otherwise it runs along N.
  const uint8_t* data;
  int64_t expert_stride, row_stride;
  const uint8_t* scales = nullptr;
  int64_t scale_expert_stride = 0, scale_row_stride = 0;
  planar::Layout planar = {};
  Floats bias = {};  // [count, columns]

  static Matrices forward(const Weights& weights, DType dtype, Floats bias);
  static Matrices backward(const Weights& weights, DType dtype);
};

// Row r of the product reads input row r / repeats.
struct Inputs {
  Floats values;
  int64_t stride;  // In elements.
  int repeats;
};

// Some rows that share an expert, and a range of their outputs.
struct Tile {
  int expert;
  const int* rows;
  int row_count;
  int first_column, columns;
};

using TileSums = float[kMaxTileRows][kMaxTileColumns];

struct alignas(kCacheLineBytes) ProductBuffers {
  uint32_t rows[kPackedRowWords];
  uint32_t panel[kColumnGrain * kPanelWords];
  float packed_sums[kMaxTileRows * kMaxTileColumns];
};

// sums[i][j] = output first_column + j of row rows[i], bias included. Its bits do not depend on the range of
// columns, which may start anywhere if the weights are K-major or dense.
void multiply_tile(Isa isa, const Matrices& matrices, const Inputs& inputs, const Tile& tile,
                   ProductBuffers& buffers, TileSums& sums);

// Rows sorted by expert, so that an expert's weights are read from memory once for all its rows.
class RowGroups {
 public:
  // Absent ids mean expert 0. A row whose id is out of range is in no group.
  RowGroups(Indices ids, int rows, int experts);

  // Below 0 for a row that is in no group.
  int expert_of(int64_t row) const { return experts_[row]; }

  // Calls body(tile, workspace) for tiles that cover every grouped row and all `columns`.
  template <class Workspace, class Body>
  void for_each_tile(const Context& context, int columns, Body body) const {
    const int width = tile_width(columns, context.threads), across = ceil_div(columns, width);
    const int64_t tiles = static_cast<int64_t>(groups_.size()) * across;
    if (context.logged_op) log_tiles(context.logged_op, across);
    for_each_task_with<Workspace>(context, tiles, [&](int64_t task, Workspace& workspace) {
      const Group& group = groups_[task / across];
      const int first = static_cast<int>(task % across) * width;
      body(Tile{group.expert, &sorted_[group.first], group.rows, first, lesser(width, columns - first)},
           workspace);
    });
  }

 private:
  struct Group {
    int expert, first, rows;
  };

  int tile_width(int columns, int threads) const;
  void log_tiles(const char* op, int each_group) const;

  std::vector<int> experts_, sorted_;
  std::vector<Group> groups_;
};

// Output i is the sum, in order and in f32, of rows [i * rows_each, (i + 1) * rows_each) of the product.
struct Outputs {
  DType dtype;
  void* data;  // [count, columns], contiguous.
  int count, rows_each;
  Floats factors = {};  // What each row is multiplied by, if present.
};

// A row that is in no group adds nothing.
void multiply_rows(const Context& context, const Matrices& matrices, const Inputs& inputs,
                   const RowGroups& groups, const Outputs& outputs);

}  // namespace lanewise::cpu
