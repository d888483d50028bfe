// Q4_0 weights times int4 activations, on the CPU.
#include "formats/q4_0/format.h"
#include "linear/cpu/product.h"

namespace lanewise::cpu {

// For each token: a byte for each code, then the excess and the step.
inline constexpr int kInt4BlockBytes = q4_0::kBlockSize + 8;
inline constexpr int kInt4PanelColumns = 32;
inline constexpr int kInt4PanelBlocks = 16;

// Weights with a byte for each nibble, sized for L1.
struct Int4Panel {
  uint32_t nibbles[kInt4PanelBlocks][kInt4PanelColumns][q4_0::kBlockSize / 4];
  float scales[kInt4PanelBlocks][kInt4PanelColumns];
};

struct alignas(kCacheLineBytes) Int4Workspace {
  Int4Panel panel;
  float sums[kMaxTileRows][kInt4PanelColumns];
};

}  // namespace lanewise::cpu

#define LANEWISE_SIMD_SOURCE "linear/cpu/q4_0_int4_simd.h"
#include "arch/cpu/for_each_isa.h"

namespace lanewise {
namespace cpu {
namespace {

void multiply_int4_activations(const Q4MatmulParams& params, const Context& context) {
  const Isa isa = context.isa;
  const int group_size = LANEWISE_FOR_ISA(isa, int4_group_size)(), groups = ceil_div(params.m, group_size);
  const int64_t group_bytes = int64_t{params.k} / q4_0::kBlockSize * kInt4BlockBytes * group_size;
  uint8_t* quantized = context.scratch.allocate<uint8_t>(groups * group_bytes);
  for_each_task(context, groups, [&](int64_t group, int64_t) {
    LANEWISE_FOR_ISA(isa, quantize_tokens)(params, static_cast<int>(group) * group_size,
                                           quantized + group * group_bytes);
  });

  const int64_t across = ceil_div(params.n, kInt4PanelColumns),
                tiles = across * ceil_div(params.m, kMaxTileRows);
  for_each_task_with<Int4Workspace>(context, tiles, [&](int64_t tile, Int4Workspace& workspace) {
    const int token = static_cast<int>(tile / across) * kMaxTileRows,
              column = static_cast<int>(tile % across) * kInt4PanelColumns;
    const int tokens = lesser(kMaxTileRows, params.m - token),
              columns = lesser(kInt4PanelColumns, params.n - column);
    LANEWISE_FOR_ISA(isa, multiply_int4)(params, quantized, token, tokens, column, workspace);
    for (int t = 0; t < tokens; ++t) {
      if (params.bias.data) add_row(isa, params.bias + column, 1.0f, columns, workspace.sums[t]);
      void* out = element_at(params.out, params.dtype, int64_t{token + t} * params.n + column);
      narrow_row(isa, workspace.sums[t], columns, params.dtype, out);
    }
  });
}

}  // namespace
}  // namespace cpu

Status q4_0_matmul(const Q4MatmulParams& params, const cpu::Context& context) {
  cpu::multiply_int4_activations(params, context);
  return {};
}

}  // namespace lanewise
