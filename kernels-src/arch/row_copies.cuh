// Gathers rows from anywhere in global memory into a tile in shared memory.
#pragma once

#include "arch/gpu.cuh"

namespace lanewise::gpu {

// An absent row is never read, and arrives as zeros: multiplying it by zero would not cancel a NaN.
template <class Element>
struct RowOf {
  Element* start;
  bool is_present;
};

using RowPointer = RowOf<uint16_t>;

// Starts this thread's part of a TileCopy. row_at(i) gives a RowOf for row i of the tile, and is called
// in increasing order of i. Elements from `columns` on arrive as zeros. A copy moves kElements at once.
template <int kElements = kVectorElements, class Copy, class Tile, class RowAt>
LANEWISE_DEVICE void start_row_copies(Copy& copy, Tile tile, int columns, RowAt row_at) {
  const int first_row = opaque(Copy::row(0));
  LANEWISE_UNROLL
  for (int first = 0; first < Copy::kVectors; first += Copy::kPanels) {
    const auto source = row_at(first_row + first / Copy::kPanels * Copy::kRowStep);
    const auto* own = source.start + Copy::vector(0) * kElements;
    LANEWISE_UNROLL
    for (int panel = 0; panel < Copy::kPanels; ++panel) {
      const int ahead = panel * Copy::kAcross * kElements;
      copy.start(tile, first + panel, own + ahead,
                 source.is_present && Copy::vector(0) * kElements < columns - ahead);
    }
  }
}

}  // namespace lanewise::gpu
