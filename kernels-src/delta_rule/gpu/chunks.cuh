// The chunked form of the rule, and what its two kernels agree on.
//
// Within a chunk, let D[i, j] be the product of the decays of tokens j + 1 to i, and d[i] that of tokens 0 to
// i. With S the state before the chunk, and a row for each token:
//
//     U   = T (V - diag(d) K S)              T = (I + diag(beta) (K K' * D, below the diagonal))^-1
//     diag(beta) out = scale diag(d) Q S + P U          P = scale Q K' * D, on and below the diagonal S   =
//     d[last] S + K' diag(D[last, :]) U
//
// T, P and the diagonal factors do not depend on S. So one kernel prepares them for all chunks at once, as a
// record for each chunk and head, and another scans the chunks in order. The L2 norms are folded into the
// record, so the scan multiplies q and k as they came, unrounded.
#pragma once

#include "arch/row_copies.cuh"
#include "delta_rule/choose.h"
#include "delta_rule/gpu/rule.cuh"

namespace lanewise::delta_rule {

// A lane for each token. A longer chunk would need more multiplies a token, and outgrow RDNA3's LDS.
inline constexpr int kChunk = kLanes;

using HeadTile = KMajorTile<kChunk, kChunkedKeySize>;

// A lower triangle is three 16 x 16 fragments. T's come first, and then P's.
using Triangles = KMajorTile<2 * 3 * 16, 16>;
enum Triangle { kSolve, kScores };

LANEWISE_DEVICE constexpr int fragment_row(int triangle, int row_tile, int column_tile) {
  return 16 * (3 * triangle + row_tile + column_tile);
}

// Each token's factors, with the norm of its q or k.
struct Factors {
  float predict[kChunk];  // Of its row of K S.
  float recall[kChunk];   // Of its row of Q S.
  float write[kChunk];    // Of its row of U, as that goes into S.
  float decay[kChunk];    // d
};

// It is copied to shared memory byte for byte, so the triangles are already swizzled.
struct alignas(kVectorBytes) ChunkRecord {
  uint8_t triangles[Triangles::kBytes];
  Factors factors;
};

// [slots, value_heads] records. A sequence's chunks have consecutive slots.
struct ChunkRecords {
  ChunkRecord* data;
  int batch_chunks;  // A batch entry's.
  // f16 lacks the range for U divided by any norm of k. There the scan gets a normalized copy of k instead.
  TokenHeads unit_keys;

  // Packed sequences leave room for each partial chunk, and so need no prefix sum.
  LANEWISE_DEVICE int first_slot(const DeltaRuleParams& params, int sequence) const {
    return params.offsets.data ? params.offset(sequence) / kChunk + sequence : sequence * batch_chunks;
  }
};

Status prepare_chunks(const DeltaRuleParams& params, ChunkRecords records, int64_t slots,
                      const Context& context);

// Starts to copy a chunk of one head. Its tokens from `count` on arrive as zeros.
template <class Copy, class Tile>
LANEWISE_DEVICE void start_chunk_copy(Copy& copy, Tile tile, const uint16_t* first, int64_t token_stride,
                                      int count, int columns) {
  start_row_copies(copy, tile, columns, [&](int row) {
    return RowPointer{const_cast<uint16_t*>(first) + row * token_stride, row < count};
  });
}

}  // namespace lanewise::delta_rule
