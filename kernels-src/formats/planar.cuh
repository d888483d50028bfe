// The planar formats on a GPU: loading a unit, and decoding it. formats/planes.h has the layout.
#pragma once

#include "arch/values.cuh"
#include "formats/gpu.cuh"
#include "formats/list.h"

#if defined(__HIP__)
#include "formats/planar_rdna3.cuh"
#else
#include "formats/planar_nvidia.cuh"
#endif

namespace lanewise::gpu {

// Every planar format, chosen at run time. The GEMM kernel's stages hold its weights as they do dense ones.
struct AnyPlanar {
  static constexpr int kBits = 16;
  using InputOrder = NaturalOrder;
};

// The planar formats that have one kind of codes.
template <class Kind>
struct Planar {
  using Codes = Kind;
  static constexpr int kBits = Codes::kLowWords + Codes::kHighWords;
};

template <>
inline constexpr bool kIsPlanar<AnyPlanar> = true;
template <class Codes>
inline constexpr bool kIsPlanar<Planar<Codes>> = true;

// Streaming suits a warp that reads whole sectors, which narrower planes do not give it.
template <int kWords, bool kStreams = false>
LANEWISE_DEVICE void load_plane(uint32_t (&words)[4], const uint8_t* from) {
  if constexpr (kWords == 4) {
    const Vector16 vector = kStreams ? load_evicting(from) : load_global<Vector16>(from);
    LANEWISE_UNROLL
    for (int i = 0; i < 4; ++i) words[i] = vector.word[i];
  } else if constexpr (kWords == 2) {
    const uint64_t both = load_global<uint64_t>(from);
    words[0] = static_cast<uint32_t>(both);
    words[1] = static_cast<uint32_t>(both >> 32);
  } else if constexpr (kWords == 1) {
    words[0] = load_global<uint32_t>(from);
  }
}

// Where a unit's word and half lie in a row of scales, in bytes.
struct ScalePlace {
  uint32_t word, half;

  ScalePlace() = default;
  LANEWISE_DEVICE ScalePlace(const planar::Layout& layout, uint32_t index)
      : word(4 * (index >> (layout.word_shift & 31))),
        half(layout.halves_start + 2 * (index >> (layout.half_shift & 31))) {}
};

// If only one format has these codes, what it has is known at compile time.
template <class Codes>
LANEWISE_DEVICE void load_scales(planar::Unit& unit, const planar::Layout& layout, const uint8_t* scales,
                                 ScalePlace place) {
  bool has_word = layout.word_shift >= 0, has_half = layout.half_shift >= 0;
  if constexpr (constexpr uint32_t kPlaces = planar::places_with<Codes>(planar::Formats{});
                (kPlaces & (kPlaces - 1)) == 0) {
    planar::with_format<Codes>(layout.format, [&](auto format) {
      has_word = format.kWordUnits > 0, has_half = format.kHalfUnits > 0;
    });
  }
  if (has_word) unit.word = load_global<uint32_t>(scales + place.word);
  if (has_half) unit.half = load_global<uint16_t>(scales + place.half);
}

struct PlanarRow {
  const uint8_t *codes, *scales;
};

// The same unit of several rows. What the format lacks is left as it was.
template <int kRows>
LANEWISE_DEVICE void load_units(planar::Unit (&units)[kRows], const planar::Layout& layout,
                                const PlanarRow (&rows)[kRows], uint32_t index) {
  planar::with_codes(layout.format, [&](auto kind) {
    using Codes = decltype(kind);
    LANEWISE_UNROLL
    for (int i = 0; i < kRows; ++i) {
      load_plane<Codes::kLowWords>(units[i].low, rows[i].codes + 4 * Codes::kLowWords * index);
      load_plane<Codes::kHighWords>(units[i].high,
                                    rows[i].codes + (layout.high_start + 4 * Codes::kHighWords * index));
    }
  });
  LANEWISE_UNROLL
  for (int i = 0; i < kRows; ++i) load_scales<void>(units[i], layout, rows[i].scales, {layout, index});
}

template <class Codes>
LANEWISE_DEVICE planar::UnitBytes bytes_of(const planar::Unit& unit) {
  if constexpr (Codes::kHasTable) {
    planar::UnitBytes bytes;
    LANEWISE_UNROLL
    for (int i = 0; i < 4; ++i) {
      uint32_t& first = bytes.words[Codes::kIsInterleaved ? 2 * i : i];
      uint32_t& second = bytes.words[Codes::kIsInterleaved ? 2 * i + 1 : i + 4];
      look_up_nibbles<Codes>(unit.low[i], first, second);
    }
    return bytes;
  } else {
    return Codes::unpack(unit);
  }
}

// A unit's weights, in any format. Each is computed in f32, so it is rounded only once more.
class UnitWeights {
 public:
  LANEWISE_DEVICE UnitWeights(const planar::Layout& layout, const planar::Unit& unit, int index) {
    planar::with_codes(layout.format, [&](auto kind) {
      using Codes = decltype(kind);
      bytes_ = bytes_of<Codes>(unit);
      planar::with_format<Codes>(
          layout.format, [&](auto format) { factors_ = format.factors(unit, index >> layout.group_shift); });
    });
  }

  // Weights 8i to 8i + 7.
  LANEWISE_DEVICE F32x8 values(int i) const {
    F32x8 weights;
    LANEWISE_UNROLL
    for (int j = 0; j < 8; ++j) {
      weights.values[j] = fmaf(byte_minus(bytes_.words[2 * i + j / 4], j % 4, factors_.zero),
                               factors_.scales[i / 2], factors_.offset);
    }
    return weights;
  }

  template <class T>
  LANEWISE_DEVICE Vector16 rounded(int i) const {
    return narrowed<T>(values(i));
  }

 private:
  planar::UnitBytes bytes_;
  planar::Factors factors_;
};

}  // namespace lanewise::gpu
