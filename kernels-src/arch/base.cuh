// The types and helpers that both vendors' primitives are built on.
#pragma once

#if defined(__HIP__)
#include <hip/hip_runtime.h>
#else
#include <cuda_runtime.h>
#endif

#include <type_traits>

#include "arch/context.h"
#include "arch/vendor.h"

#define LANEWISE_DEVICE __device__ __forceinline__
#define LANEWISE_UNROLL _Pragma("unroll")
#define LANEWISE_NO_UNROLL _Pragma("unroll 1")

namespace lanewise::gpu {

// Element types are only tags. Values are held in pairs, as the two halves of a uint32_t.
struct BF16 {};
struct F16 {};

template <class T>
inline constexpr bool kIsBF16 = std::is_same_v<T, BF16>;

template <class Body>
auto with_element_type(DType dtype, Body body) {
  return dtype == DType::kBF16 ? body(BF16{}) : body(F16{});
}

// The unit of every 128-bit load and store: eight 16-bit elements.
struct alignas(16) Vector16 {
  uint32_t word[4];
};

inline constexpr int kVectorBytes = 16;
inline constexpr int kVectorElements = 8;
inline constexpr float kInfinity = __builtin_huge_valf();

LANEWISE_DEVICE int thread_id() { return static_cast<int>(threadIdx.x); }
LANEWISE_DEVICE int lane_id() { return static_cast<int>(threadIdx.x % kLanes); }

// All shared memory is dynamic, and is addressed by byte offset. wgmma needs the 1024-byte alignment.
template <class T>
LANEWISE_DEVICE T* shared_at(uint32_t offset) {
  extern __shared__ __attribute__((aligned(1024))) uint8_t shared_memory[];
  return reinterpret_cast<T*>(shared_memory + offset);
}

// A matrix of 16-bit elements in shared memory, stored as column panels at most 128 bytes wide. Within a
// panel, a vector's position is XORed with its row number, so that reading the same vector of eight rows has
// no bank conflict. For a full panel this is the 128-byte swizzle of wgmma and TMA.
template <int kRowCount, int kColumnCount>
struct SwizzledTile {
  static constexpr int kRows = kRowCount, kColumns = kColumnCount;
  static constexpr uint32_t kBytes = kRows * kColumns * 2;
  static constexpr uint32_t kRowVectors = kColumns / kVectorElements;
  static constexpr uint32_t kPanelVectors = lesser(kRowVectors, 8u);

  uint32_t base;

  // The byte offset of a vector from the tile's start. `twist` is XORed into the swizzle as well.
  LANEWISE_DEVICE static uint32_t place(uint32_t row, uint32_t vector, uint32_t twist = 0) {
    const uint32_t within = (vector ^ (row / (8 / kPanelVectors)) ^ twist) % kPanelVectors;
    return ((vector / kPanelVectors * kRows + row) * kPanelVectors + within) * kVectorBytes;
  }

  // base + place(row + r, vector + v), from own = place(row, vector), which varies by lane, and step =
  // place(r, v), which is usually a constant. row and r must share no set bit, and nor must vector and v. The
  // swizzle is linear over XOR, so a lane needs at most eight address registers for a whole tile, and the
  // rest of each step becomes an immediate offset.
  LANEWISE_DEVICE uint32_t offset(uint32_t own, uint32_t step) const {
    constexpr uint32_t kSwizzled = (kPanelVectors - 1) * kVectorBytes;
    return base + (own ^ (step & kSwizzled)) + (step & ~kSwizzled);
  }
};

// Which of a tile's vectors each thread copies. Neighbouring threads take neighbouring vectors of a row, so
// loads coalesce. A thread has kOwnRows rows, and the same vector of each panel in them. Its i-th vector is
// vector(i) of row(i).
template <class Tile, int kThreads>
struct ThreadMap {
  // Threads side by side in a row: one panel's worth, or more if the tile has too few rows for all threads.
  static constexpr int kAcross = greater<int>(Tile::kPanelVectors, kThreads / Tile::kRows);
  static constexpr int kPanels = Tile::kRowVectors / kAcross;
  static constexpr int kRowStep = kThreads / kAcross, kOwnRows = Tile::kRows / kRowStep;
  static constexpr int kVectors = kOwnRows * kPanels;
  static_assert(kVectors * kThreads == Tile::kRows * Tile::kRowVectors);

  LANEWISE_DEVICE static int row(int i) { return threadIdx.x % kThreads / kAcross + i / kPanels * kRowStep; }
  LANEWISE_DEVICE static int vector(int i) { return threadIdx.x % kAcross + i % kPanels * kAcross; }

  LANEWISE_DEVICE static uint32_t offset(Tile tile, int i) {
    return tile.offset(Tile::place(row(0), vector(0)),
                       Tile::place(i / kPanels * kRowStep, i % kPanels * kAcross));
  }
};

}  // namespace lanewise::gpu
