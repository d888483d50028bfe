// Moving values between lanes, as DPP, v_permlane and the LDS permutes do.
#pragma once

#include "../statement.h"

namespace rdna3 {

struct Shuffle {
  static constexpr i8 kNoLane = -1;

  template <class Pick>
  static Shuffle from(Pick pick) {
    Shuffle shuffle;
    for (int lane = 0; lane < kLanes; ++lane) shuffle.source[lane] = i8(pick(lane));
    return shuffle;
  }

  // Fills `result`, and returns which of the lanes in `exec` are to be written.
  u32 apply(const Lanes& values, u32 exec, Lanes& result) const {
    const u32 readable = reads_inactive ? kAllLanes : exec;
    u32 found = 0;
    for (int lane = 0; lane < kLanes; ++lane) {
      const bool valid = source[lane] != kNoLane && has_lane(readable, source[lane]);
      result[lane] = valid ? values[source[lane]] : 0;
      found |= u32{valid} << lane;
    }
    return exec & enabled & (missing_reads_zero ? kAllLanes : found);
  }

  std::array<i8, kLanes> source;
  u32 enabled = kAllLanes;
  bool reads_inactive = false;
  bool missing_reads_zero = true;  // Otherwise a lane with no source is not written.
};

// Takes a statement's DPP modifiers, if it has any.
std::optional<Shuffle> take_dpp(Statement& statement);

}  // namespace rdna3
