#pragma once

namespace lanewise::gpu {

// Each choose.h takes the vendor as an argument, so that a host-only test can ask about either.
enum class Vendor { kNvidia, kRdna3 };

inline constexpr int kLanes = 32;

}  // namespace lanewise::gpu
