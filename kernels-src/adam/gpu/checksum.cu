// Checksums on the GPU, in one launch. A block takes a tile, and each thread 16 bytes at a time.
#include "adam/checksum.h"
#include "arch/gpu.cuh"

namespace lanewise {
namespace adam {

using namespace gpu;

constexpr int kThreads = 128;

__global__ void __launch_bounds__(kThreads) sum_tiles(ChecksumParams params) {
  constexpr int kStep = kThreads * kVectorBytes;
  pdl_wait_and_trigger();
  const ChecksumTile tile = checksum_tile(params, blockIdx.x);
  const StridedTensor tensor = params.tensors[tile.tensor];
  const Dimension* dims = params.dims + tensor.first_dim;
  const bool is_contiguous = tensor.dim_count == 1 && dims[0].stride == tensor.element_bytes;

  Checksum sum;
  uint64_t byte = tile.begin + thread_id() * kVectorBytes;
  const uint64_t end = tile.end;
  if (is_contiguous && reinterpret_cast<uintptr_t>(tensor.data) % kVectorBytes == 0) {
    for (; byte + kVectorBytes <= end; byte += kStep) {
      const auto words = bit_cast<AlignedArray<uint64_t, 2>>(load_global<Vector16>(tensor.data + byte));
      sum.add(words.values[0], byte / 8);
      sum.add(words.values[1], byte / 8 + 1);
    }
  }
  for (; byte < end; byte += kStep) add_strided(sum, tensor, dims, byte, lesser(byte + kVectorBytes, end));

  const uint32_t low = reduce_lanes(sum.low, Sum{}), high = reduce_lanes(sum.high, Sum{});
  if (lane_id() == 0) {
    atomicAdd(&params.sums[tile.tensor].low, low);
    atomicAdd(&params.sums[tile.tensor].high, high);
  }
}

}  // namespace adam

Status checksums(const ChecksumParams& params, const gpu::Context& context) {
  return gpu::launch<adam::sum_tiles>(context, params.tiles, adam::kThreads, 0, params);
}

}  // namespace lanewise
