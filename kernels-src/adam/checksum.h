// A 64-bit checksum of each of many tensors, by which CPUAdamW notices a write from outside.
//
// A tensor's elements, in row-major order, are packed into 64-bit words. Each word is hashed with its
// position, and the hashes are summed. So the result does not depend on strides or on the order of the work.
// A change to one word always shows, since the hash is a bijection. Any other is missed once in 2^64.
#pragma once

#include "adam/params.h"

namespace lanewise {

inline constexpr int64_t kChecksumTileBytes = 64 * 1024;

// The two halves of the hashes are summed separately, since a warp shuffle moves 32 bits.
struct Checksum {
  uint32_t low = 0, high = 0;

  LANEWISE_INLINE void add(uint64_t word, uint64_t position) {
    const uint64_t hash = split_mix(word + position * 0xD1B54A32D192ED03);
    low += static_cast<uint32_t>(hash);
    high += static_cast<uint32_t>(hash >> 32);
  }
};

struct Dimension {
  int64_t size, stride;  // The stride is in bytes.
};

struct StridedTensor {
  const char* data;
  int64_t bytes;             // Of its elements, without the gaps.
  int64_t first_tile;        // Counted across all the tensors.
  int element_bytes;         // 2 or 4.
  int first_dim, dim_count;  // At least one, innermost first.
};

struct ChecksumParams {
  const StridedTensor* tensors;
  const Dimension* dims;
  int tensor_count;
  int64_t tiles;
  Checksum* sums;  // One for each tensor. They start at zero.
};

// Some of a tensor's bytes, counted as if it were contiguous.
struct ChecksumTile {
  int tensor;
  int64_t begin, end;
};

LANEWISE_INLINE ChecksumTile checksum_tile(const ChecksumParams& params, int64_t tile) {
  int low = 0;
  for (int high = params.tensor_count; high - low > 1;) {
    const int middle = (low + high) / 2;
    if (params.tensors[middle].first_tile <= tile) {
      low = middle;
    } else {
      high = middle;
    }
  }
  const int64_t begin = (tile - params.tensors[low].first_tile) * kChecksumTileBytes;
  return {low, begin, lesser(begin + kChecksumTileBytes, params.tensors[low].bytes)};
}

LANEWISE_INLINE const char* element_address(const StridedTensor& tensor, const Dimension* dims,
                                            uint64_t index) {
  const char* address = tensor.data;
  for (int dim = 0; dim < tensor.dim_count; ++dim) {
    address += index % dims[dim].size * dims[dim].stride;
    index /= dims[dim].size;
  }
  return address;
}

// Adds the words from byte `begin` to `end`, an element at a time. Zeros fill a tensor's last word.
LANEWISE_INLINE void add_strided(Checksum& sum, const StridedTensor& tensor, const Dimension* dims,
                                 uint64_t begin, uint64_t end) {
  const Dimension row = dims[0];
  const char* address = nullptr;
  uint64_t word = 0, left_in_row = 0;
  for (uint64_t byte = begin; byte < end; --left_in_row, address += row.stride) {
    if (left_in_row == 0) {
      const uint64_t index = tensor.element_bytes == 2 ? byte / 2 : byte / 4;
      address = element_address(tensor, dims, index);
      left_in_row = row.size - index % row.size;
    }
    const uint64_t bits = tensor.element_bytes == 2 ? *reinterpret_cast<const uint16_t*>(address)
                                                    : *reinterpret_cast<const uint32_t*>(address);
    word |= bits << byte % 8 * 8;
    byte += tensor.element_bytes;
    if (byte % 8 == 0 || byte == end) {
      sum.add(word, (byte - 1) / 8);
      word = 0;
    }
  }
}

Status checksums(const ChecksumParams& params, const cpu::Context& context);
Status checksums(const ChecksumParams& params, const gpu::Context& context);

}  // namespace lanewise
