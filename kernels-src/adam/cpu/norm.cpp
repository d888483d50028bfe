// The gradients' norm on the CPU. The chunks, and the order of their sums, do not depend on the threads.
#include <algorithm>
#include <numeric>

#include "adam/params.h"
#include "arch/cpu/tasks.h"

#define LANEWISE_SIMD_SOURCE "adam/cpu/norm_simd.h"
#include "arch/cpu/for_each_isa.h"

namespace lanewise {

Status sum_of_squares(const SquaresParams& params, const cpu::Context& context) {
  constexpr int64_t kChunkElements = 1 << 16;
  int64_t* firsts = context.scratch.allocate<int64_t>(params.tensor_count + 1);  // Each one's first chunk.
  firsts[0] = 0;
  for (int64_t i = 0; i < params.tensor_count; ++i) {
    firsts[i + 1] = firsts[i] + ceil_div(params.counts[i], kChunkElements);
  }
  const int64_t chunks = firsts[params.tensor_count];
  double* sums = context.scratch.allocate<double>(chunks);

  const auto sum_chunk = LANEWISE_FOR_ISA(context.isa, sum_of_squares);
  cpu::for_each_task(context, chunks, [&](int64_t chunk, int64_t) {
    const int64_t i = std::upper_bound(firsts, firsts + params.tensor_count, chunk) - firsts - 1;
    const int64_t begin = (chunk - firsts[i]) * kChunkElements;
    sums[chunk] = sum_chunk(params.tensors[i], begin, lesser(begin + kChunkElements, params.counts[i]));
  });
  *params.total = std::accumulate(sums, sums + chunks, 0.0);
  return {};
}

}  // namespace lanewise
