// A format of 256-weight blocks, with the block's word repeated for its second half. Runs of 128 columns can
// then be reordered, as a GGUF file's Qwen3.5 needs. It shares the format's place in list.h: only
// Layout::word_shift tells the two apart.
#pragma once

namespace lanewise::planar {

template <class Format>
inline constexpr bool kHasHalfBlocks = Format::kGguf.block_units == 8;

template <class Format>
struct HalfBlocks : Format {
  static constexpr int kWordUnits = 4;
};

}  // namespace lanewise::planar
