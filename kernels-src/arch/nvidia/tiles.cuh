// 16 x 16 fragments on mma.sync, and the shared-memory tiles that ldmatrix and cp.async serve.
//
// A multiply is C[m, n] += sum over k of A[m, k] B[n, k], so both operands are rows by K. A fragment is four
// 8 x 8 matrices. With g = lane / 4 and t = lane % 4, a lane holds columns 2t and 2t + 1 of row g of each:
//
//                FragmentA::pairs       FragmentB::pairs        Accumulator::values
//                 k 0-7    k 8-15        k 0-7    k 8-15         n 0-7     n 8-15
//               +--------+--------+    +--------+--------+    +---------+---------+
//     rows 0-7  |  [0]   |  [2]   |    |  [0]   |  [1]   |    | [0] [1] | [4] [5] |  slot 0
//               +--------+--------+    +--------+--------+    +---------+---------+
//     rows 8-15 |  [1]   |  [3]   |    |  [2]   |  [3]   |    | [2] [3] | [6] [7] |  slot 1
//               +--------+--------+    +--------+--------+    +---------+---------+
//
// So an accumulator, packed pair by pair, is already an A fragment.
#pragma once

#include "arch/nvidia/lanes.cuh"

namespace lanewise::gpu {

// row_of and k_of give where each of the four matrices starts.
struct FragmentA {
  uint32_t pairs[4];

  LANEWISE_DEVICE static uint32_t row_of(uint32_t matrix) { return matrix % 2 * 8; }
  LANEWISE_DEVICE static uint32_t k_of(uint32_t matrix) { return matrix / 2 * 8; }
};

struct FragmentB {
  uint32_t pairs[4];

  LANEWISE_DEVICE static uint32_t row_of(uint32_t matrix) { return matrix / 2 * 8; }
  LANEWISE_DEVICE static uint32_t k_of(uint32_t matrix) { return matrix % 2 * 8; }
};

// A lane holds parts of kRowSlots rows. Its value i is in row(slot_of(i)) and column(i).
struct Accumulator {
  static constexpr int kValues = 8, kRowSlots = 2;

  float values[kValues];

  LANEWISE_DEVICE static constexpr int slot_of(int i) { return i / 2 % 2; }
  LANEWISE_DEVICE static int row(int slot) { return lane_id() / 4 + 8 * slot; }
  LANEWISE_DEVICE static constexpr int column_step(int i) { return i % 2 + i / 4 * 8; }
  LANEWISE_DEVICE static int column(int i) { return lane_id() % 4 * 2 + column_step(i); }

  // Combines a value over the lanes that share a row.
  template <class Combine>
  LANEWISE_DEVICE static float across_row(float value, Combine combine) {
    value = combine(value, shuffle_xor<1>(value));
    return combine(value, shuffle_xor<2>(value));
  }
};

// One mma.sync: eight columns, which is half of an Accumulator.
template <class T>
LANEWISE_DEVICE void mma_16x8(float* sums, const FragmentA& lhs, uint32_t rhs0, uint32_t rhs1) {
#define LANEWISE_MMA(type)                                                   \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(lhs.pairs[0]), "r"(lhs.pairs[1]), "r"(lhs.pairs[2]), "r"(lhs.pairs[3]), "r"(rhs0), "r"(rhs1))
  if constexpr (kIsBF16<T>) {
    LANEWISE_MMA("bf16");
  } else {
    LANEWISE_MMA("f16");
  }
#undef LANEWISE_MMA
}

template <class T>
LANEWISE_DEVICE void multiply_add(Accumulator& sums, const FragmentA& lhs, const FragmentB& rhs) {
  mma_16x8<T>(sums.values, lhs, rhs.pairs[0], rhs.pairs[1]);
  mma_16x8<T>(sums.values + 4, lhs, rhs.pairs[2], rhs.pairs[3]);
}

// Rounds an accumulator into the A operand of the next multiply. Its columns become K.
template <class T>
LANEWISE_DEVICE FragmentA to_fragment_a(const Accumulator& tile) {
  FragmentA lhs;
  LANEWISE_UNROLL
  for (int i = 0; i < 4; ++i) lhs.pairs[i] = pack<T>(tile.values[2 * i], tile.values[2 * i + 1]);
  return lhs;
}

// A scheduling barrier, so that fragment loads are not hoisted until registers spill. Only RDNA3 needs it.
LANEWISE_DEVICE void limit_lookahead() {}

LANEWISE_DEVICE uint32_t shared_address(uint32_t offset) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(shared_at<uint8_t>(0))) + offset;
}

// Loads four 8 x 8 matrices. Lanes 8q to 8q + 7 give the offsets of the rows of matrix q.
template <bool kTranspose>
LANEWISE_DEVICE void ldmatrix_x4(uint32_t (&to)[4], uint32_t offset) {
#define LANEWISE_LDMATRIX(modifier)                                                           \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])                           \
               : "r"(shared_address(offset)))
  if constexpr (kTranspose) {
    LANEWISE_LDMATRIX(".trans");
  } else {
    LANEWISE_LDMATRIX("");
  }
#undef LANEWISE_LDMATRIX
}

// A tile whose source has K contiguous, as queries and keys do. load(row, k) gives a 16 x 16 fragment.
template <int kRowCount, int kTileK>
struct KMajorTile : SwizzledTile<kRowCount, kTileK> {
  template <class Fragment>
  LANEWISE_DEVICE Fragment load(int row, int k) const {
    const uint32_t matrix = lane_id() / 8;
    const uint32_t own = this->place(Fragment::row_of(matrix) + lane_id() % 8, Fragment::k_of(matrix) / 8);
    Fragment fragment;
    ldmatrix_x4<false>(fragment.pairs, this->offset(own, this->place(row, k / 8)));
    return fragment;
  }
};

// A tile whose source has M or N contiguous, as attention's values do. Its loads transpose.
template <int kTileK, int kRowCount>
struct MnMajorTile : SwizzledTile<kTileK, kRowCount> {
  template <class Fragment>
  LANEWISE_DEVICE Fragment load(int row, int k) const {
    const uint32_t matrix = lane_id() / 8;
    const uint32_t own = this->place(Fragment::k_of(matrix) + lane_id() % 8, Fragment::row_of(matrix) / 8);
    Fragment fragment;
    ldmatrix_x4<true>(fragment.pairs, this->offset(own, this->place(k, row / 8)));
    return fragment;
  }
};

// A tile that is used both ways: as a KMajorTile at its base, and as an MnMajorTile through columns().
template <int kRowCount, int kColumnCount>
struct TwoWayTile : SwizzledTile<kRowCount, kColumnCount> {
  LANEWISE_DEVICE MnMajorTile<kRowCount, kColumnCount> columns() const { return {{this->base}}; }
};

template <int kTileK>
struct GlobalRows;  // Defined only for RDNA3.

// ptxas 13 can turn a cp.async with a cache policy into an illegal instruction. So only sm_90, which we can
// run, gets the policy, and the release checks search its machine code for that fault.
#if __CUDA_ARCH__ == 900
inline constexpr bool kCopiesTakePolicies = true;
#else
inline constexpr bool kCopiesTakePolicies = false;
#endif

// Copies 16 bytes to shared memory. When `present` is false it reads nothing, and writes zeros.
template <bool kIsReadOnce = false>
LANEWISE_DEVICE void copy_async(uint32_t offset, const void* from, bool present) {
  if constexpr (kIsReadOnce && kCopiesTakePolicies) {
    asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;" ::"r"(
                     shared_address(offset)),
                 "l"(from), "r"(present ? 16 : 0), "l"(evict_first()));
  } else {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared_address(offset)),
                 "l"(from), "r"(present ? 16 : 0));
  }
}

LANEWISE_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;"); }

// Waits until at most kPending of this thread's commits are in flight.
template <int kPending>
LANEWISE_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Whether a copy in flight occupies registers, as on RDNA3. If so, a main loop should start its copies after
// the part that needs the most registers.
inline constexpr bool kCopiesHoldRegisters = false;

// Copies a tile from global memory. Call start for each of the thread's vectors, and commit_copies. After
// other work, call finish, wait_for_copies and sync_block.
template <class Tile, int kThreads, bool kIsReadOnce = false>
struct TileCopy : ThreadMap<Tile, kThreads> {
  LANEWISE_DEVICE void start(Tile tile, int i, const void* from, bool present) {
    copy_async<kIsReadOnce>(this->offset(tile, i), from, present);
  }

  LANEWISE_DEVICE void finish(Tile) {}
};

}  // namespace lanewise::gpu
