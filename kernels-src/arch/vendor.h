#pragma once

namespace lanewise::gpu {

// Choosers take the vendor as a value, so that plain C++ can test them for either.
enum class Vendor { kNvidia, kRdna3 };

inline constexpr int kLanes = 32;

}  // namespace lanewise::gpu
