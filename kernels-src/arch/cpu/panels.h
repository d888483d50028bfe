// The sizes of the panel product (panels_simd.h) that are the same on every instruction set.
#pragma once

#include "arch/cpu/isa.h"

namespace lanewise::cpu {

// Sources are read this many values at a time, which is one block of a four-bit format.
inline constexpr int kBlockValues = 32;

// Every register tile's height divides this, so panels and sums have room for a multiple of it.
inline constexpr int kTileRowsMultiple = 24;

// The most words in a row of a panel. The pitch is not a power of two, so rows fall in different cache sets.
inline constexpr int kPanelWords = 256;
inline constexpr int kPanelPitch = kPanelWords + kMaxLanes;

inline constexpr int kMaxRegisterTileWidth = 4 * kMaxLanes;

}  // namespace lanewise::cpu
