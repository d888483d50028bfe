// What both vendors' primitives are written in.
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

// Element types are tags. Their values travel in pairs, as the two halves of a uint32_t.
struct BF16 {};
struct F16 {};

template <class T>
inline constexpr bool kIsBF16 = std::is_same_v<T, BF16>;

template <class Body>
auto with_element_type(DType dtype, Body body) {
  return dtype == DType::kBF16 ? body(BF16{}) : body(F16{});
}

// Sixteen bytes: the unit of every wide load and store.
struct alignas(16) Piece {
  uint32_t word[4];
};

inline constexpr int kPieceBytes = 16;
inline constexpr int kPieceElements = 8;
inline constexpr float kInfinity = __builtin_huge_valf();

LANEWISE_DEVICE int thread_id() { return static_cast<int>(threadIdx.x); }
LANEWISE_DEVICE int lane_id() { return static_cast<int>(threadIdx.x % kLanes); }

// Shared memory is all dynamic, and is addressed by byte offset. wgmma needs the alignment.
template <class T>
LANEWISE_DEVICE T* shared_at(uint32_t offset) {
  extern __shared__ __attribute__((aligned(1024))) uint8_t shared_memory[];
  return reinterpret_cast<T*>(shared_memory + offset);
}

// Lines of 16-bit elements in shared memory, cut into panels at most 128 bytes wide. Within a panel a line's
// pieces are permuted by its number, so that the same piece of eight lines covers all 32 banks. At full
// width this is wgmma's 128-byte swizzle.
template <int kLineCount, int kColumnCount>
struct SwizzledTile {
  static constexpr int kLines = kLineCount, kColumns = kColumnCount;
  static constexpr uint32_t kBytes = kLines * kColumns * 2;
  static constexpr uint32_t kLinePieces = kColumns / kPieceElements;
  static constexpr uint32_t kPanelPieces = lesser(kLinePieces, 8u);

  uint32_t base;

  // Bytes from the tile's start. `twist` permutes the line's pieces further.
  LANEWISE_DEVICE static uint32_t place(uint32_t line, uint32_t piece, uint32_t twist = 0) {
    const uint32_t within = (piece ^ (line / (8 / kPanelPieces)) ^ twist) % kPanelPieces;
    return ((piece / kPanelPieces * kLines + line) * kPanelPieces + within) * kPieceBytes;
  }

  // Joins a lane's own place with a step that is usually a constant. Their lines must have no bit in common,
  // and nor must their pieces. The swizzle is linear over XOR, so a lane needs at most eight addresses for
  // the whole tile, and the rest fits in an instruction's offset.
  LANEWISE_DEVICE uint32_t offset(uint32_t own, uint32_t step) const {
    constexpr uint32_t kSwizzled = (kPanelPieces - 1) * kPieceBytes;
    return base + (own ^ (step & kSwizzled)) + (step & ~kSwizzled);
  }
};

// Deals a tile's pieces to a block's threads. Neighbours take neighbouring pieces of a line, and a thread has
// the same piece of each panel, in each of its kOwnLines lines. Its piece i is in its line i / kPanels.
template <class Tile, int kThreads>
struct LineMajorPieces {
  // A tile with too few lines to go round is dealt whole lines at a time.
  static constexpr int kAcross = greater<int>(Tile::kPanelPieces, kThreads / Tile::kLines);
  static constexpr int kPanels = Tile::kLinePieces / kAcross;
  static constexpr int kLineStep = kThreads / kAcross, kOwnLines = Tile::kLines / kLineStep;
  static constexpr int kPieces = kOwnLines * kPanels;
  static_assert(kPieces * kThreads == Tile::kLines * Tile::kLinePieces);

  LANEWISE_DEVICE static int line(int i) {
    return threadIdx.x % kThreads / kAcross + i / kPanels * kLineStep;
  }
  LANEWISE_DEVICE static int piece(int i) { return threadIdx.x % kAcross + i % kPanels * kAcross; }

  LANEWISE_DEVICE static uint32_t offset(Tile tile, int i) {
    return tile.offset(Tile::place(line(0), piece(0)),
                       Tile::place(i / kPanels * kLineStep, i % kPanels * kAcross));
  }
};

}  // namespace lanewise::gpu
