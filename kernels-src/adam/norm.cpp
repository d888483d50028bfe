// The gradients' norm on the CPU. The pieces and the order of their sums do not depend on the threads.
#include <algorithm>
#include <numeric>

#include "adam/params.h"
#include "arch/cpu/tasks.h"

#define LANEWISE_SIMD_SOURCE "adam/norm_simd.h"
#include "arch/cpu/for_each_isa.h"

namespace lanewise {

Status sum_of_squares(const SquaresParams& params, const cpu::Context& context) {
  constexpr int64_t kPieceElements = 1 << 16;
  int64_t* firsts = context.scratch.allocate<int64_t>(params.tensor_count + 1);  // Each tensor's first piece.
  firsts[0] = 0;
  for (int64_t i = 0; i < params.tensor_count; ++i) {
    firsts[i + 1] = firsts[i] + ceil_div(params.counts[i], kPieceElements);
  }
  const int64_t pieces = firsts[params.tensor_count];
  double* sums = context.scratch.allocate<double>(pieces);

  const auto sum_piece = LANEWISE_FOR_ISA(context.isa, sum_of_squares);
  cpu::for_each_task(context, pieces, [&](int64_t piece, int64_t) {
    const int64_t i = std::upper_bound(firsts, firsts + params.tensor_count, piece) - firsts - 1;
    const int64_t begin = (piece - firsts[i]) * kPieceElements;
    sums[piece] = sum_piece(params.tensors[i], begin, lesser(begin + kPieceElements, params.counts[i]));
  });
  *params.total = std::accumulate(sums, sums + pieces, 0.0);
  return {};
}

}  // namespace lanewise
