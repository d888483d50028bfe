// Vector floating-point operations.
#include "dot2.h"
#include "vector_alu.h"

namespace rdna3 {
namespace {

constexpr f32 kInfinity = std::numeric_limits<f32>::infinity();
constexpr f32 kNan = std::numeric_limits<f32>::quiet_NaN();
constexpr f32 kSmallestNormal = std::numeric_limits<f32>::min();

i32 biased_exponent(f32 value) { return bit_field(to_bits(value), 23, 8); }
i32 frexp_exponent(double value) { return value != 0 && std::isfinite(value) ? std::ilogb(value) + 1 : 0; }

// IEEE division is v_div_scale on each operand, Newton steps, v_div_fmas and v_div_fixup. Scaling keeps the
// steps clear of subnormals. The flag says that it changed the quotient, which v_div_fmas then undoes.
//
// This departs from AMD's pseudocode, whose two steps cannot undo each other: v_div_fmas scales by 2^64 or
// 2^-64, not 2^32, and v_div_scale scales a huge denominator down, not up. With those changes, clang's
// division is correctly rounded (test_compiled.py).
Flagged<f32> divide_scale(f32 value, f32 denominator, f32 numerator) {
  if (numerator == 0 || denominator == 0) return {kNan, false};
  const f32 up = value * 0x1p64f, down = value * 0x1p-64f;
  const bool tiny_reciprocal = std::abs(denominator) > 1 / kSmallestNormal;
  const bool tiny_quotient = std::abs(double{numerator} / denominator) < kSmallestNormal;
  if (biased_exponent(numerator) - biased_exponent(denominator) >= 96)
    return {value == denominator ? up : value, true};
  if (biased_exponent(denominator) == 0) return {up, false};
  if (tiny_reciprocal && tiny_quotient) return {value == denominator ? down : value, true};
  if (tiny_reciprocal) return {down, false};
  if (tiny_quotient) return {value == numerator ? up : value, true};
  return {biased_exponent(numerator) <= 23 ? up : value, false};
}

f32 divide_fmas(f32 a, f32 b, f32 quotient, bool scaled) {
  if (!scaled) return fused(a, b, quotient);
  return f32((double{a} * b + quotient) * (std::abs(quotient) >= 1 ? 0x1p64 : 0x1p-64));
}

f32 divide_fixup(f32 quotient, f32 denominator, f32 numerator) {
  const auto is_special = [](f32 value) { return value == 0 || !std::isfinite(value); };
  if (is_special(numerator) || is_special(denominator)) return numerator / denominator;
  const f32 sign = std::signbit(numerator) == std::signbit(denominator) ? 1 : -1;
  if (biased_exponent(numerator) - biased_exponent(denominator) < -150) return sign * 0;
  return std::copysign(std::isnan(quotient) ? kInfinity : quotient, sign);  // Only overflow gives NaN.
}

template <class T>
Decoder dot2_decoder() {
  const LaneLoop loop = [](const LaneSources& sources, Lanes* result) {
    using namespace dot2;
    for (int lane = 0; lane < kLanes; lane += kWidth) {
      const auto read = [&](int source) { return read_unaligned<Ints>(&(*sources[source])[lane]); };
      const Step step{{Factors::of<T>(read(0)), Factors::of<T>(read(0) >> 16)},
                      {Factors::of<T>(read(1)), Factors::of<T>(read(1) >> 16)}};
      const Ints sum = step.add_to(read(2));
      std::memcpy(&(*result)[lane], &sum, sizeof(sum));
    }
    return u32{0};
  };
  return vector_decoder(Signature::of<f32, Pair<T>, Pair<T>, f32>(), loop);
}

// Correctly rounded, or nearly, where the hardware is good to 1 ULP. The f32 forms flush subnormals.
template <class F>
void add_transcendental(Opcodes& opcodes, const std::string& name, F) {
  add_vector(opcodes, {
                          {name + "_f32", [](f32 a) { return flush_subnormal(F{}(flush_subnormal(a))); }},
                          {name + "_f16", [](f16 a) { return f16(F{}(f32(a))); }},
                      });
}

template <class T>
void add_arithmetic(Opcodes& opcodes, const std::string& type) {
  constexpr auto add = [](T a, T b) -> T { return a + b; };
  constexpr auto multiply = [](T a, T b) -> T { return a * b; };
  constexpr auto fma = [](T a, T b, T c) { return fused(a, b, c); };
  add_vector(opcodes, {
                          {"v_add_" + type, add},
                          {"v_sub_" + type, [](T a, T b) -> T { return a - b; }},
                          {"v_subrev_" + type, [](T a, T b) -> T { return b - a; }},
                          {"v_mul_" + type, multiply},
                          {"v_fma_" + type, fma},
                          {"v_fmac_" + type, fma},
                          {"v_fmamk_" + type, fma},
                          {"v_fmaak_" + type, fma},
                          {"v_floor_" + type, [](T a) -> T { return std::floor(f32(a)); }},
                          {"v_ceil_" + type, [](T a) -> T { return std::ceil(f32(a)); }},
                          {"v_trunc_" + type, [](T a) -> T { return std::trunc(f32(a)); }},
                          {"v_rndne_" + type, [](T a) -> T { return std::nearbyint(f32(a)); }},
                      });
  if constexpr (sizeof(T) == 2) {
    add_vector(opcodes, {
                            {"v_pk_add_f16", packed(add)},
                            {"v_pk_mul_f16", packed(multiply)},
                            {"v_pk_fma_f16", packed(fma)},
                            {"v_pk_fmac_f16", packed(fma)},
                        });
  }
  add_extremes<T>(opcodes, type);
}

void add_conversions(Opcodes& opcodes) {
  constexpr auto truncate_pair = [](f32 a, f32 b) {
    return Pair<f16>{truncate_to_f16(a), truncate_to_f16(b)};
  };
  add_vector(opcodes,
             {
                 {"v_cvt_f32_f16", [](f16 a) { return f32(a); }},
                 {"v_cvt_f16_f32", [](f32 a) { return f16(a); }},
                 {"v_cvt_f64_f32", [](f32 a) { return double{a}; }},
                 {"v_cvt_f32_f64", [](double a) { return f32(a); }},
                 {"v_cvt_f32_i32", [](i32 a) { return f32(a); }},
                 {"v_cvt_f32_u32", [](u32 a) { return f32(a); }},
                 {"v_cvt_i32_f32", [](f32 a) { return saturate<i32>(a); }},
                 {"v_cvt_u32_f32", [](f32 a) { return saturate<u32>(a); }},
                 {"v_cvt_floor_i32_f32", [](f32 a) { return saturate<i32>(std::floor(a)); }},
                 {"v_cvt_nearest_i32_f32", [](f32 a) { return saturate<i32>(std::floor(a + 0.5f)); }},
                 {"v_cvt_f16_i16", [](i16 a) { return f16(f32(a)); }},
                 {"v_cvt_f16_u16", [](u16 a) { return f16(f32(a)); }},
                 {"v_cvt_i16_f16", [](f16 a) { return saturate<i16>(f32(a)); }},
                 {"v_cvt_u16_f16", [](f16 a) { return saturate<u16>(f32(a)); }},
                 {"v_cvt_f32_ubyte0", [](u32 a) { return f32(u8(a)); }},
                 {"v_cvt_f32_ubyte1", [](u32 a) { return f32(u8(a >> 8)); }},
                 {"v_cvt_f32_ubyte2", [](u32 a) { return f32(u8(a >> 16)); }},
                 {"v_cvt_f32_ubyte3", [](u32 a) { return f32(u8(a >> 24)); }},
                 {"v_cvt_off_f32_i4", [](i32 a) { return f32(bit_field(a, 0, 4)) / 16; }},
                 {"v_cvt_pk_rtz_f16_f32", truncate_pair},
                 {"v_pack_b32_f16", [](f16 a, f16 b) { return Pair<f16>{a, b}; }},
             });
}

}  // namespace

void add_float(Opcodes& opcodes) {
  add_arithmetic<f32>(opcodes, "f32");
  add_arithmetic<f16>(opcodes, "f16");
  add_conversions(opcodes);
  add_transcendental(opcodes, "v_exp", [](f32 a) { return std::exp2(a); });
  add_transcendental(opcodes, "v_log", [](f32 a) { return std::log2(a); });
  add_transcendental(opcodes, "v_rcp", [](f32 a) { return 1 / a; });
  add_transcendental(opcodes, "v_sqrt", [](f32 a) { return std::sqrt(a); });
  add_transcendental(opcodes, "v_rsq", [](f32 a) { return f32(1 / std::sqrt(double{a})); });
  opcodes["v_rcp_iflag_f32"] = opcodes.at("v_rcp_f32");

  constexpr auto mix_to_half = [](Mixed a, Mixed b, Mixed c) {
    return f16(fused(a.value, b.value, c.value));
  };
  add_vector(
      opcodes,
      {
          {"v_mul_dx9_zero_f32", [](f32 a, f32 b) { return a == 0 || b == 0 ? 0 : a * b; }},
          {"v_fract_f32", [](f32 a) { return std::min(a - std::floor(a), 0x1.fffffep-1f); }},
          {"v_ldexp_f32", [](f32 a, i32 n) { return std::ldexp(a, n); }},
          {"v_ldexp_f16", [](f16 a, i16 n) { return f16(std::ldexp(f32(a), n)); }},
          {"v_frexp_mant_f32", [](f32 a) { return std::ldexp(a, -frexp_exponent(a)); }},
          {"v_frexp_exp_i32_f32", [](f32 a) { return frexp_exponent(a); }},
          {"v_frexp_exp_i32_f64", [](double a) { return frexp_exponent(a); }},
          {"v_div_scale_f32", [](f32 a, f32 b, f32 c) { return divide_scale(a, b, c); }},
          {"v_div_fmas_f32", [](f32 a, f32 b, f32 c, bool scaled) { return divide_fmas(a, b, c, scaled); }},
          {"v_div_fixup_f32", [](f32 a, f32 b, f32 c) { return divide_fixup(a, b, c); }},
          {"v_fma_mix_f32", [](Mixed a, Mixed b, Mixed c) { return fused(a.value, b.value, c.value); }},
          {"v_fma_mixlo_f16", mix_to_half},
      });
  opcodes["v_dot2_f32_f16"] = opcodes["v_dot2acc_f32_f16"] = dot2_decoder<f16>();
  opcodes["v_dot2_f32_bf16"] = opcodes["v_dot2acc_f32_bf16"] = dot2_decoder<bf16>();
  opcodes["v_fma_mixhi_f16"] = [low = opcodes.at("v_fma_mixlo_f16")](Statement& statement) {
    statement.operands.at(0).half = Operand::kHigh;
    return low(statement);
  };
}

}  // namespace rdna3
