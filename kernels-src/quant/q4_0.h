// GGUF's Q4_0. A block is an f16 scale, then 16 bytes that each pair element j with j + 16.
#pragma once

namespace lanewise::q4_0 {

inline constexpr int kBlockSize = 32;
inline constexpr int kBlockBytes = 18;

}  // namespace lanewise::q4_0
