// Checksums on the CPU. Only strided parameters need them there.
#include "adam/checksum.h"
#include "arch/cpu/tasks.h"

namespace lanewise {

Status checksums(const ChecksumParams& params, const cpu::Context& context) {
  cpu::for_each_task(context, params.tiles, [&](int64_t task, int64_t) {
    const ChecksumTile tile = checksum_tile(params, task);
    const StridedTensor tensor = params.tensors[tile.tensor];
    Checksum sum;
    add_strided(sum, tensor, params.dims + tensor.first_dim, tile.begin, tile.end);
    __atomic_fetch_add(&params.sums[tile.tensor].low, sum.low, __ATOMIC_RELAXED);
    __atomic_fetch_add(&params.sums[tile.tensor].high, sum.high, __ATOMIC_RELAXED);
  });
  return {};
}

}  // namespace lanewise
