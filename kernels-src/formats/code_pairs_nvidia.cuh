// Turns a unit's codes into scaled 16-bit pairs, for NVIDIA's GEMV.
//
// A whole number below 256, read as a bf16 or an f16, is subnormal or just above. So it is in proportion to
// that number, and needs no conversion: an fma's factor scales it up.
#pragma once

#include "formats/planar.cuh"

namespace lanewise::gpu {

// eight(i) has the codes of weights 8i to 8i + 7, times 2^shift(i), one to each half of a word.
template <class Codes>
class CodePairs {
 public:
  LANEWISE_DEVICE explicit CodePairs(const planar::Unit& unit) : bytes_(bytes_of<Codes>(unit)) {}

  LANEWISE_DEVICE static Vector16 arrange(Vector16 inputs) { return inputs; }
  LANEWISE_DEVICE static constexpr int shift(int) { return 0; }

  LANEWISE_DEVICE Vector16 eight(int i) const {
    Vector16 pairs;
    LANEWISE_UNROLL
    for (int j = 0; j < 4; ++j)
      pairs.word[j] = __byte_perm(bytes_.words[2 * i + j / 2], 0, j % 2 ? 0x4342 : 0x4140);
    return pairs;
  }

 private:
  planar::UnitBytes bytes_;
};

// A mask takes two nibbles where they lie. Of each four weights, that gives the even ones first.
template <>
class CodePairs<planar::Int4> {
 public:
  LANEWISE_DEVICE explicit CodePairs(const planar::Unit& unit) : nibbles_(bit_cast<Vector16>(unit.low)) {}

  LANEWISE_DEVICE static Vector16 arrange(Vector16 x) {
    return {{__byte_perm(x.word[0], x.word[1], 0x5410), __byte_perm(x.word[0], x.word[1], 0x7632),
             __byte_perm(x.word[2], x.word[3], 0x5410), __byte_perm(x.word[2], x.word[3], 0x7632)}};
  }
  LANEWISE_DEVICE static constexpr int shift(int i) { return i / 2 * 4; }

  LANEWISE_DEVICE Vector16 eight(int i) const {
    Vector16 pairs;
    LANEWISE_UNROLL
    for (int j = 0; j < 4; ++j)
      pairs.word[j] = nibbles_.word[i % 2 * 2 + j / 2] >> j % 2 * 8 & 0x000F000Fu << shift(i);
    return pairs;
  }

 private:
  Vector16 nibbles_;
};

// (code - kCentre) * subscale / kUnit, in one fma. The subscale is an int8, and kCentre a power of two.
template <class T, int kCentre>
struct SubscaledPairs {
  static constexpr float kUnit = kIsBF16<T> ? 0x1p13f : 0x1p16f;

  float subscale;

  LANEWISE_DEVICE explicit SubscaledPairs(float value) : subscale(value) {}

  LANEWISE_DEVICE Vector16 times(Vector16 pairs, int shift) const {
    constexpr float kUp = kIsBF16<T> ? 0x1p120f : 0x1p8f;
    const uint32_t terms = pack<T>(subscale * (kUp / (1 << shift)), subscale * (-kCentre / kUnit));
    LANEWISE_UNROLL
    for (uint32_t& pair : pairs.word) pair = multiply_add_pairs<T>(pair, twice(terms, 0), twice(terms, 1));
    return pairs;
  }
};

// (code - zero) * scale / kUnit, for any scale in T's range. It is split in two, so that only the product is
// rounded.
template <class T>
class ScaledPairs {
 public:
  static constexpr float kUnit = kIsBF16<T> ? 0x1p6f : 0x1p9f;

  LANEWISE_DEVICE ScaledPairs(float zero, float scale)
      : minus_zero_(pack<T>(-zero / kUnit, -zero / kUnit)),
        scale_(pack<T>(scale, scale - unpack<T>(pack<T>(scale, 0.0f)).x)) {}

  LANEWISE_DEVICE Vector16 times(Vector16 pairs, int shift) const {
    const uint32_t up =
        (kIsBF16<T> ? (254 - shift) << 7 : (30 - shift) << 10) * 0x00010001u;  // 2^127, or 2^15.
    LANEWISE_UNROLL
    for (uint32_t& pair : pairs.word) {
      const uint32_t value = multiply_add_pairs<T>(pair, up, minus_zero_);
      pair = multiply_add_pairs<T>(value, twice(scale_, 0), multiply_pairs<T>(value, twice(scale_, 1)));
    }
    return pairs;
  }

 private:
  uint32_t minus_zero_, scale_;
};

}  // namespace lanewise::gpu
