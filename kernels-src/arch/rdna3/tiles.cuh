// 16 x 16 fragments on WMMA, and their tiles in LDS. nvidia/tiles.cuh says what each shared name means.
//
// WMMA spreads a column of its result over a lane's registers. We multiply with the operands exchanged, so
// that a lane holds half of a row instead, and a row's maximum or sum needs one exchange between lanes.
// Row r, for r below 16, lives in lanes r and r + 16:
//
//                   Fragment::pairs (A and B alike)        Accumulator::values
//                     [0]     [1]    ...    [7]          [0]    [1]   ...   [7]
//                  +-------+-------+-----+---------+   +------+------+-----+------+
//     lane r       | k 0,1 | k 2,3 | ... | k 14,15 |   | n 0  | n 2  | ... | n 14 |
//                  +-------+-------+-----+---------+   +------+------+-----+------+
//     lane r + 16  | k 0,1 | k 2,3 | ... | k 14,15 |   | n 1  | n 3  | ... | n 15 |
//                  +-------+-------+-----+---------+   +------+------+-----+------+
#pragma once

#include "arch/rdna3/lanes.cuh"

namespace lanewise::gpu {

struct Fragment {
  uint32_t pairs[8];
};

using FragmentA = Fragment;
using FragmentB = Fragment;

// Builds two fragments, of 32 rows in all, when each lane l has decoded pair i of row l. Exchanging pairs
// between the half-waves costs less than each decoding all 32 rows.
LANEWISE_DEVICE void share_own_row(Fragment (&tiles)[2], int i, uint32_t pair) {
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
LANEWISE_DEVICE void multiply_add(Accumulator& sums, const FragmentA& lhs, const FragmentB& rhs) {
  if constexpr (kIsBF16<T>) {
    using Bits = Vector<short, 16>;
    sums.values =
        __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(bit_cast<Bits>(rhs), bit_cast<Bits>(lhs), sums.values);
  } else {
    using Halves = Vector<_Float16, 16>;
    sums.values =
        __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(bit_cast<Halves>(rhs), bit_cast<Halves>(lhs), sums.values);
  }
  // Without this, LLVM sinks the multiply to where its sums are used, and keeps all fragments live.
  asm volatile("" : "+v"(sums.values));
}

// The lower half-wave has the even columns and the upper the odd ones. A fragment needs all in both.
template <class T>
LANEWISE_DEVICE FragmentA to_fragment_a(const Accumulator& tile) {
  const uint32_t in_column_order = lane_id() < 16 ? kLowHalves : 0x01000504u;
  FragmentA lhs;
  LANEWISE_UNROLL
  for (int i = 0; i < 8; i += 2) {
    const float first = tile.values[i], second = tile.values[i + 1];
    // RDNA3 has no instruction to round to bf16. Rounding ties away from zero costs a quarter as much as
    // rounding them to even.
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
LANEWISE_DEVICE Fragment load_fragment(Tile tile, uint32_t own, uint32_t step) {
  const Vector16 halves[2] = {*shared_at<Vector16>(tile.offset(own, step)),
                              *shared_at<Vector16>(tile.offset(own, step ^ kVectorBytes))};
  return bit_cast<Fragment>(halves);
}

template <int kRowCount, int kTileK>
struct KMajorTile : SwizzledTile<kRowCount, kTileK> {
  template <class>
  LANEWISE_DEVICE Fragment load(int row, int k) const {
    return load_fragment(*this, this->place(lane_id() % 16, 0), this->place(row, k / 8));
  }
};

// LDS has no transposing load, so TileCopy transposes the tile as it stores it. Neighbouring lanes then store
// eight rows apart, and the swizzle's twist keeps them in different banks.
template <int kTileK, int kRowCount>
struct MnMajorTile : SwizzledTile<kRowCount, kTileK> {
  template <class>
  LANEWISE_DEVICE Fragment load(int row, int k) const {
    return load_fragment(*this, this->place(lane_id() % 16, 0, lane_id() % 16 / 8),
                         this->place(row, k / 8, row / 8));
  }
};

// Stored twice: once K-major, and once transposed.
template <int kRowCount, int kColumnCount>
struct TwoWayTile : SwizzledTile<kRowCount, kColumnCount> {
  static constexpr uint32_t kBytes = 2 * SwizzledTile<kRowCount, kColumnCount>::kBytes;

  LANEWISE_DEVICE MnMajorTile<kRowCount, kColumnCount> columns() const { return {{this->base + kBytes / 2}}; }
};

// Sixteen rows whose fragments are loaded straight from global memory, with no tile in LDS. That is efficient
// here, since a lane's part of a fragment is 32 contiguous bytes.
template <int kTileK>
struct GlobalRows {
  const uint16_t* own_row;
  int length;

  template <class>
  LANEWISE_DEVICE Fragment load(int, int k) const {
    // Without `opaque`, the loads are hoisted out of the caller's loop, and registers spill.
    const uint16_t* from = opaque(own_row);
    const Vector16 halves[2] = {k < length ? load_streaming(from + k) : Vector16{},
                                k + 8 < length ? load_streaming(from + k + 8) : Vector16{}};
    return bit_cast<Fragment>(halves);
  }
};

// There is no cp.async, so copies pass through registers: start loads them, and finish stores them to LDS.
inline constexpr bool kCopiesHoldRegisters = true;

LANEWISE_DEVICE void commit_copies() {}

template <int kPending>
LANEWISE_DEVICE void wait_for_copies() {}

template <int kCount>
struct StagedVectors {
  Vector16 staged[kCount];

  template <class Tile>
  LANEWISE_DEVICE void start(Tile, int i, const void* from, bool present) {
    staged[i] = present ? load_streaming(from) : Vector16{};
  }
};

template <class Tile, int kThreads, bool kIsReadOnce = false>
struct TileCopy : ThreadMap<Tile, kThreads>, StagedVectors<ThreadMap<Tile, kThreads>::kVectors> {
  LANEWISE_DEVICE void finish(Tile tile) {
    LANEWISE_UNROLL
    for (int i = 0; i < this->kVectors; ++i) {
      *shared_at<Vector16>(this->offset(tile, i)) = this->staged[i];
    }
  }
};

// The transposing copy. A thread loads the same vector from several consecutive source rows, and stores each
// of its eight elements as a short run along K.
template <int kTileK, int kRowCount, int kThreads, bool kIsReadOnce>
struct TileCopy<MnMajorTile<kTileK, kRowCount>, kThreads, kIsReadOnce>
    : StagedVectors<kTileK * kRowCount / 8 / kThreads> {
  static constexpr int kVectors = kTileK * kRowCount / 8 / kThreads;
  static constexpr int kPanels = 1, kAcross = 0, kOwnRows = kVectors, kRowStep = 1, kRuns = kTileK / kVectors;
  static constexpr int kStorePairs = lesser(kVectors / 2, 4);
  static_assert(kVectors >= 2 && kRowCount % 64 == 0);

  LANEWISE_DEVICE static int row(int i) { return threadIdx.x / 8 % kRuns * kVectors + i; }
  LANEWISE_DEVICE static int vector(int) { return threadIdx.x / (8 * kRuns) * 8 + threadIdx.x % 8; }

  LANEWISE_DEVICE void finish(MnMajorTile<kTileK, kRowCount> tile) {
    const uint32_t own = opaque(tile.place(8 * vector(0), row(0) / 8, vector(0)) + row(0) % 8 * 2);
    LANEWISE_UNROLL
    for (int element = 0; element < kVectorElements; ++element) {
      LANEWISE_UNROLL
      for (int first = 0; first < kVectors; first += 2 * kStorePairs) {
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

template <int kRowCount, int kColumnCount, int kThreads>
struct TileCopy<TwoWayTile<kRowCount, kColumnCount>, kThreads>
    : TileCopy<MnMajorTile<kRowCount, kColumnCount>, kThreads> {
  LANEWISE_DEVICE void finish(TwoWayTile<kRowCount, kColumnCount> tile) {
    const uint32_t own = opaque(tile.place(this->row(0), this->vector(0)));
    LANEWISE_UNROLL
    for (int i = 0; i < this->kVectors; ++i)
      *shared_at<Vector16>(tile.offset(own, tile.place(i, 0))) = this->staged[i];
    TileCopy<MnMajorTile<kRowCount, kColumnCount>, kThreads>::finish(tile.columns());
  }
};

}  // namespace lanewise::gpu
