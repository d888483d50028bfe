// GGUF's Q4_0. A block is an f16 scale, then 16 bytes. Byte j has the code of element j in its low nibble,
// and of element j + 16 in its high one. A weight is (code - 8) * scale.
#pragma once

namespace lanewise::q4_0 {

inline constexpr int kBlockSize = 32;
inline constexpr int kBlockBytes = 18;

}  // namespace lanewise::q4_0
