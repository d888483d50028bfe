// 16 x 16 tiles on WMMA.
//
// WMMA spreads a column of its result over a lane's registers. We multiply with the operands exchanged, so
// that a lane holds half of a row instead, and a row's maximum or sum needs one exchange between lanes.
#pragma once

#include "arch/rdna3/lanes.cuh"

namespace lanewise::gpu {

// Lanes l and l + 16 both hold all of line l.
struct Operand {
  uint32_t pairs[8];
};

using Lhs = Operand;
using Rhs = Operand;

// Lane l has decoded pair i of line l, of 32. Trading them costs less than each half-wave decoding all 32.
LANEWISE_DEVICE void share_own_line(Operand (&tiles)[2], int i, uint32_t pair) {
  const uint32_t theirs = shuffle_xor<16>(pair);
  tiles[0].pairs[i] = lane_id() < 16 ? pair : theirs;
  tiles[1].pairs[i] = lane_id() < 16 ? theirs : pair;
}

struct Accumulator {
  static constexpr int kValues = 8, kRowSlots = 1;

  Vector<float, kValues> values;

  LANEWISE_DEVICE static constexpr int slot_of(int) { return 0; }
  LANEWISE_DEVICE static int row(int) { return lane_id() % 16; }
  LANEWISE_DEVICE static constexpr int column_step(int i) { return 2 * i; }
  LANEWISE_DEVICE static int column(int i) { return lane_id() / 16 + column_step(i); }

  template <class Combine>
  LANEWISE_DEVICE static float across_row(float value, Combine combine) {
    return combine(value, shuffle_xor<16>(value));
  }
};

template <class T>
LANEWISE_DEVICE void multiply_add(Accumulator& sums, const Lhs& lhs, const Rhs& rhs) {
  if constexpr (kIsBF16<T>) {
    using Bits = Vector<short, 16>;
    sums.values =
        __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(bit_cast<Bits>(rhs), bit_cast<Bits>(lhs), sums.values);
  } else {
    using Halves = Vector<_Float16, 16>;
    sums.values =
        __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(bit_cast<Halves>(rhs), bit_cast<Halves>(lhs), sums.values);
  }
  // Or LLVM sinks the multiply to where its sums are used, and keeps every operand alive until then.
  asm volatile("" : "+v"(sums.values));
}

// The lower half-wave has the even columns and the upper the odd ones; both need them all.
template <class T>
LANEWISE_DEVICE Lhs to_lhs(const Accumulator& tile) {
  const uint32_t in_column_order = lane_id() < 16 ? kLowHalves : 0x01000504u;
  Lhs lhs;
  LANEWISE_UNROLL
  for (int i = 0; i < 8; i += 2) {
    const float first = tile.values[i], second = tile.values[i + 1];
    // There is no bf16 conversion. Ties round up, for a quarter of the cost of rounding them to even.
    const uint32_t mine = kIsBF16<T> ? pick_bytes(bit_cast<uint32_t>(first) + 0x8000,
                                                  bit_cast<uint32_t>(second) + 0x8000, kHighHalves)
                                     : pack<T>(first, second);
    const uint32_t theirs = shuffle_xor<16>(mine);
    lhs.pairs[i] = pick_bytes(mine, theirs, in_column_order);
    lhs.pairs[i + 1] = pick_bytes(mine, theirs, in_column_order + 0x02020202u);
  }
  return lhs;
}

LANEWISE_DEVICE void limit_lookahead() { __builtin_amdgcn_sched_barrier(0); }

template <class Tile>
LANEWISE_DEVICE Operand load_operand(Tile tile, uint32_t own, uint32_t step) {
  const Piece halves[2] = {*shared_at<Piece>(tile.offset(own, step)),
                           *shared_at<Piece>(tile.offset(own, step ^ kPieceBytes))};
  return bit_cast<Operand>(halves);
}

template <int kLineCount, int kDepth>
struct RowTile : SwizzledTile<kLineCount, kDepth> {
  template <class>
  LANEWISE_DEVICE Operand load(int line, int depth) const {
    return load_operand(*this, this->place(lane_id() % 16, 0), this->place(line, depth / 8));
  }
};

// No LDS load transposes, so the tile is transposed on its way in. The lanes that store it are eight lines
// apart, and the twist spreads them over the banks.
template <int kDepth, int kLineCount>
struct ColumnTile : SwizzledTile<kLineCount, kDepth> {
  template <class>
  LANEWISE_DEVICE Operand load(int line, int depth) const {
    return load_operand(*this, this->place(lane_id() % 16, 0, lane_id() % 16 / 8),
                        this->place(line, depth / 8, line / 8));
  }
};

// Two copies, one of each kind.
template <int kLineCount, int kColumnCount>
struct TwoWayTile : SwizzledTile<kLineCount, kColumnCount> {
  static constexpr uint32_t kBytes = 2 * SwizzledTile<kLineCount, kColumnCount>::kBytes;

  LANEWISE_DEVICE ColumnTile<kLineCount, kColumnCount> columns() const { return {{this->base + kBytes / 2}}; }
};

// Sixteen lines that stay in global memory: a lane's share of an operand is contiguous there.
template <int kDepth>
struct GlobalLines {
  const uint16_t* own_line;
  int length;

  template <class>
  LANEWISE_DEVICE Operand load(int, int depth) const {
    // Or the loads would be lifted out of the caller's loop, into registers that it does not have.
    const uint16_t* from = unhoisted(own_line);
    const Piece halves[2] = {depth < length ? load_streaming(from + depth) : Piece{},
                             depth + 8 < length ? load_streaming(from + depth + 8) : Piece{}};
    return bit_cast<Operand>(halves);
  }
};

// Copies pass through registers: start loads them, and finish stores them.
inline constexpr bool kCopiesHoldRegisters = true;

LANEWISE_DEVICE void commit_copies() {}

template <int kPending>
LANEWISE_DEVICE void wait_for_copies() {}

template <int kCount>
struct StagedPieces {
  Piece staged[kCount];

  template <class Tile>
  LANEWISE_DEVICE void start(Tile, int i, const void* from, bool present) {
    staged[i] = present ? load_streaming(from) : Piece{};
  }
};

template <class Tile, int kThreads, bool kIsReadOnce = false>
struct TileCopy : LineMajorPieces<Tile, kThreads>, StagedPieces<LineMajorPieces<Tile, kThreads>::kPieces> {
  LANEWISE_DEVICE void finish(Tile tile) {
    LANEWISE_UNROLL
    for (int i = 0; i < this->kPieces; ++i) {
      *shared_at<Piece>(this->offset(tile, i)) = this->staged[i];
    }
  }
};

// A thread takes one piece from each of several neighbouring source lines, and stores eight runs of depth.
template <int kDepth, int kLineCount, int kThreads, bool kIsReadOnce>
struct TileCopy<ColumnTile<kDepth, kLineCount>, kThreads, kIsReadOnce>
    : StagedPieces<kDepth * kLineCount / 8 / kThreads> {
  static constexpr int kPieces = kDepth * kLineCount / 8 / kThreads;
  static constexpr int kPanels = 1, kAcross = 0, kOwnLines = kPieces, kLineStep = 1, kRuns = kDepth / kPieces;
  static constexpr int kStorePairs = lesser(kPieces / 2, 4);
  static_assert(kPieces >= 2 && kLineCount % 64 == 0);

  LANEWISE_DEVICE static int line(int i) { return threadIdx.x / 8 % kRuns * kPieces + i; }
  LANEWISE_DEVICE static int piece(int) { return threadIdx.x / (8 * kRuns) * 8 + threadIdx.x % 8; }

  LANEWISE_DEVICE void finish(ColumnTile<kDepth, kLineCount> tile) {
    const uint32_t own = unhoisted(tile.place(8 * piece(0), line(0) / 8, piece(0)) + line(0) % 8 * 2);
    LANEWISE_UNROLL
    for (int element = 0; element < kPieceElements; ++element) {
      LANEWISE_UNROLL
      for (int first = 0; first < kPieces; first += 2 * kStorePairs) {
        Vector<uint32_t, kStorePairs> run;
        LANEWISE_UNROLL
        for (int i = 0; i < kStorePairs; ++i) {
          run[i] = pick_bytes(this->staged[first + 2 * i].word[element / 2],
                              this->staged[first + 2 * i + 1].word[element / 2],
                              element % 2 ? kHighHalves : kLowHalves);
        }
        *shared_at<decltype(run)>(tile.offset(own, tile.place(element, first / 8))) = run;
      }
    }
  }
};

template <int kLineCount, int kColumnCount, int kThreads>
struct TileCopy<TwoWayTile<kLineCount, kColumnCount>, kThreads>
    : TileCopy<ColumnTile<kLineCount, kColumnCount>, kThreads> {
  LANEWISE_DEVICE void finish(TwoWayTile<kLineCount, kColumnCount> tile) {
    const uint32_t own = unhoisted(tile.place(this->line(0), this->piece(0)));
    LANEWISE_UNROLL
    for (int i = 0; i < this->kPieces; ++i)
      *shared_at<Piece>(tile.offset(own, tile.place(i, 0))) = this->staged[i];
    TileCopy<ColumnTile<kLineCount, kColumnCount>, kThreads>::finish(tile.columns());
  }
};

}  // namespace lanewise::gpu
