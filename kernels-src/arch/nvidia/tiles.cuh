// 16 x 16 tiles on mma.sync, ldmatrix and cp.async. In the layouts, g is lane / 4 and t is lane % 4.
#pragma once

#include "arch/nvidia/lanes.cuh"

namespace lanewise::gpu {

// Four 8 x 8 quarters, each a register that holds line g at depths 2t and 2t + 1.
struct Lhs {
  uint32_t pairs[4];  // Lines 0-7 and 8-15 at depth 0, then both at depth 8.

  LANEWISE_DEVICE static uint32_t line_of(uint32_t quarter) { return quarter % 2 * 8; }
  LANEWISE_DEVICE static uint32_t depth_of(uint32_t quarter) { return quarter / 2 * 8; }
};

struct Rhs {
  uint32_t pairs[4];  // Lines 0-7 at depths 0 and 8, then lines 8-15 at both.

  LANEWISE_DEVICE static uint32_t line_of(uint32_t quarter) { return quarter / 2 * 8; }
  LANEWISE_DEVICE static uint32_t depth_of(uint32_t quarter) { return quarter % 2 * 8; }
};

// Rows are the Lhs's lines and columns the Rhs's. A lane holds parts of kRowSlots rows.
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

// Eight columns: half of an Accumulator.
template <class T>
LANEWISE_DEVICE void mma_16x8(float* sums, const Lhs& lhs, uint32_t rhs0, uint32_t rhs1) {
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
LANEWISE_DEVICE void multiply_add(Accumulator& sums, const Lhs& lhs, const Rhs& rhs) {
  mma_16x8<T>(sums.values, lhs, rhs.pairs[0], rhs.pairs[1]);
  mma_16x8<T>(sums.values + 4, lhs, rhs.pairs[2], rhs.pairs[3]);
}

// The accumulator's columns become the depth.
template <class T>
LANEWISE_DEVICE Lhs to_lhs(const Accumulator& tile) {
  Lhs lhs;
  LANEWISE_UNROLL
  for (int i = 0; i < 4; ++i) lhs.pairs[i] = pack<T>(tile.values[2 * i], tile.values[2 * i + 1]);
  return lhs;
}

// Keeps the compiler from loading operands so far ahead that registers spill. ptxas needs no help.
LANEWISE_DEVICE void limit_lookahead() {}

LANEWISE_DEVICE uint32_t shared_address(uint32_t offset) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(shared_at<uint8_t>(0))) + offset;
}

// Lanes 8q to 8q + 7 give the offsets of quarter q's lines.
template <bool kTranspose>
LANEWISE_DEVICE void load_quarters(uint32_t (&to)[4], uint32_t offset) {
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

// A tile whose source has its depth contiguous.
template <int kLineCount, int kDepth>
struct RowTile : SwizzledTile<kLineCount, kDepth> {
  template <class Operand>
  LANEWISE_DEVICE Operand load(int line, int depth) const {
    const uint32_t quarter = lane_id() / 8;
    const uint32_t own =
        this->place(Operand::line_of(quarter) + lane_id() % 8, Operand::depth_of(quarter) / 8);
    Operand operand;
    load_quarters<false>(operand.pairs, this->offset(own, this->place(line, depth / 8)));
    return operand;
  }
};

// A tile whose source has a line for each depth, like attention's values.
template <int kDepth, int kLineCount>
struct ColumnTile : SwizzledTile<kDepth, kLineCount> {
  template <class Operand>
  LANEWISE_DEVICE Operand load(int line, int depth) const {
    const uint32_t quarter = lane_id() / 8;
    const uint32_t own =
        this->place(Operand::depth_of(quarter) + lane_id() % 8, Operand::line_of(quarter) / 8);
    Operand operand;
    load_quarters<true>(operand.pairs, this->offset(own, this->place(depth, line / 8)));
    return operand;
  }
};

// A tile that is read as a RowTile at its base, and also as columns.
template <int kLineCount, int kColumnCount>
struct TwoWayTile : SwizzledTile<kLineCount, kColumnCount> {
  LANEWISE_DEVICE ColumnTile<kLineCount, kColumnCount> columns() const { return {{this->base}}; }
};

template <int kDepth>
struct GlobalLines;  // Only RDNA3 has a use for them.

// ptxas 13 can turn a copy with a cache policy into an illegal instruction. So only the card that we test on
// gets one, and a release's machine code is searched for the fault.
#if __CUDA_ARCH__ == 900
inline constexpr bool kCopiesTakePolicies = true;
#else
inline constexpr bool kCopiesTakePolicies = false;
#endif

// Writes zeros, and reads nothing, when `present` is false.
template <bool kIsReadOnce = false>
LANEWISE_DEVICE void copy_piece_async(uint32_t offset, const void* from, bool present) {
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

// Where copies do hold registers, start them after the step that needs the most.
inline constexpr bool kCopiesHoldRegisters = false;

// Fills a tile: start each piece, commit_copies, do other work, then finish, wait_for_copies and sync_block.
template <class Tile, int kThreads, bool kIsReadOnce = false>
struct TileCopy : LineMajorPieces<Tile, kThreads> {
  LANEWISE_DEVICE void start(Tile tile, int i, const void* from, bool present) {
    copy_piece_async<kIsReadOnce>(this->offset(tile, i), from, present);
  }

  LANEWISE_DEVICE void finish(Tile) {}
};

}  // namespace lanewise::gpu
