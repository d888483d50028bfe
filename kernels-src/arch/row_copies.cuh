// Gathers rows of 16-bit elements from anywhere in global memory into a tile in shared memory.
#pragma once

#include "arch/gpu.cuh"

namespace lanewise::gpu {

// An absent row is never read, and arrives as zeros: multiplying it by zero would not cancel a NaN.
struct RowPointer {
  uint16_t* start;
  bool is_present;
};

// Starts this thread's part of a TileCopy. row_at(i) gives a RowPointer for row i of the tile, and is called
// in increasing order of i. Elements from `columns` on arrive as zeros.
template <class Copy, class Tile, class RowAt>
LANEWISE_DEVICE void start_row_copies(Copy& copy, Tile tile, int columns, RowAt row_at) {
  const int first_row = opaque(Copy::row(0));
  LANEWISE_UNROLL
  for (int first = 0; first < Copy::kVectors; first += Copy::kPanels) {
    const RowPointer source = row_at(first_row + first / Copy::kPanels * Copy::kRowStep);
    const uint16_t* own = source.start + Copy::vector(0) * kVectorElements;
    LANEWISE_UNROLL
    for (int panel = 0; panel < Copy::kPanels; ++panel) {
      const int ahead = panel * Copy::kAcross * kVectorElements;
      copy.start(tile, first + panel, own + ahead,
                 source.is_present && Copy::vector(0) * kVectorElements < columns - ahead);
    }
  }
}

}  // namespace lanewise::gpu
