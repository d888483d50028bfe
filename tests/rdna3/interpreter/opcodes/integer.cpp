// Vector integer and bit operations.
#include "vector_alu.h"

namespace rdna3 {
namespace {

u32 u24(u32 value) { return value & 0xffffff; }
i64 i24(u32 value) { return i32(value << 8) >> 8; }

// One byte of v_perm_b32: a byte of high:low, the sign of one of its 16-bit parts, or a constant.
[[gnu::always_inline]] u32 permute_byte(u32 high, u32 low, u32 selector) {
  const u32 byte = (selector & 4 ? high : low) >> 8 * (selector & 3) & 0xff;
  const u32 sign = (selector & 2 ? high : low) >> (selector & 1 ? 31 : 15) & 1;
  return selector < 8 ? byte : selector < 12 ? sign * 0xff : selector == 12 ? 0 : 0xff;
}

[[gnu::always_inline]] u32 permute(u32 high, u32 low, u32 selectors) {
  const auto byte = [&](int shift) { return permute_byte(high, low, selectors >> shift & 0xff) << shift; };
  return byte(0) | byte(8) | byte(16) | byte(24);
}

// The types' signs say how to extend the fields.
template <int kBits, class A, class B>
constexpr auto kDot = [](A a, B b, u32 sum) {
#pragma unroll
  for (int at = 0; at < 32; at += kBits) sum += bit_field(a, at, kBits) * bit_field(b, at, kBits);
  return sum;
};

template <int kBits>
void add_dots(Opcodes& opcodes, const std::string& mixed, const std::string& plain) {
  add_vector(opcodes, {
                          {plain, kDot<kBits, u32, u32>},
                          {mixed, kDot<kBits, u32, u32>},
                          {mixed + " neg_lo:[1,0,0]", kDot<kBits, i32, u32>},
                          {mixed + " neg_lo:[0,1,0]", kDot<kBits, u32, i32>},
                          {mixed + " neg_lo:[1,1,0]", kDot<kBits, i32, i32>},
                      });
}

// A 16-bit opcode and its packed twin.
template <class F>
void add_halves(Opcodes& opcodes, const std::string& name, const std::string& packed_name, F function) {
  add_vector(opcodes, {{name, function}, {packed_name, packed(function)}});
}

template <class T>
void add_16_bit_sums(Opcodes& opcodes, const std::string& type) {
  add_halves(opcodes, "v_add_nc_" + type, "v_pk_add_" + type, [](T a, T b) { return T(a + b); });
  add_halves(opcodes, "v_sub_nc_" + type, "v_pk_sub_" + type, [](T a, T b) { return T(a - b); });
  add_halves(opcodes, "v_mad_" + type, "v_pk_mad_" + type, [](T a, T b, T c) { return T(u32(a) * b + c); });
  const std::string clamped = type + " clamp";
  add_halves(opcodes, "v_add_nc_" + clamped, "v_pk_add_" + clamped,
             [](T a, T b) { return saturate<T>(a + b); });
  add_halves(opcodes, "v_sub_nc_" + clamped, "v_pk_sub_" + clamped,
             [](T a, T b) { return saturate<T>(a - b); });
}

void add_16_bit(Opcodes& opcodes) {
  add_16_bit_sums<u16>(opcodes, "u16");
  add_16_bit_sums<i16>(opcodes, "i16");
  add_halves(opcodes, "v_mul_lo_u16", "v_pk_mul_lo_u16", [](u16 a, u16 b) { return u16(u32{a} * b); });
  add_halves(opcodes, "v_lshlrev_b16", "v_pk_lshlrev_b16", [](u16 n, u16 a) { return u16(a << n % 16); });
  add_halves(opcodes, "v_lshrrev_b16", "v_pk_lshrrev_b16", [](u16 n, u16 a) { return u16(a >> n % 16); });
  add_halves(opcodes, "v_ashrrev_i16", "v_pk_ashrrev_i16", [](u16 n, i16 a) { return i16(a >> n % 16); });
  add_vector(
      opcodes,
      {
          {"v_mov_b16", [](u16 a) { return a; }},
          {"v_cndmask_b16", [](u16 a, u16 b, bool second) { return second ? b : a; }},
          {"v_not_b16", [](u16 a) { return u16(~a); }},
          {"v_and_b16", [](u16 a, u16 b) { return u16(a & b); }},
          {"v_or_b16", [](u16 a, u16 b) { return u16(a | b); }},
          {"v_xor_b16", [](u16 a, u16 b) { return u16(a ^ b); }},
          {"v_mad_u32_u16", [](u16 a, u16 b, u32 c) { return u32{a} * b + c; }},
          {"v_mad_i32_i16", [](i16 a, i16 b, u32 c) { return a * b + c; }},
          {"v_cvt_u32_u16", [](u16 a) { return u32{a}; }},
          {"v_cvt_i32_i16", [](i16 a) { return i32{a}; }},
          {"v_cvt_pk_u16_u32", [](u32 a, u32 b) { return Pair<u16>{saturate<u16>(a), saturate<u16>(b)}; }},
          {"v_cvt_pk_i16_i32", [](i32 a, i32 b) { return Pair<i16>{saturate<i16>(a), saturate<i16>(b)}; }},
      });
}

void add_arithmetic(Opcodes& opcodes) {
  add_vector(
      opcodes,
      {
          {"v_add_nc_u32", [](u32 a, u32 b) { return a + b; }},
          {"v_add_nc_i32", [](u32 a, u32 b) { return a + b; }},
          {"v_sub_nc_u32", [](u32 a, u32 b) { return a - b; }},
          {"v_sub_nc_i32", [](u32 a, u32 b) { return a - b; }},
          {"v_subrev_nc_u32", [](u32 a, u32 b) { return b - a; }},
          {"v_add_nc_u32 clamp", [](u32 a, u32 b) { return saturate<u32>(i64{a} + b); }},
          {"v_add_nc_i32 clamp", [](i32 a, i32 b) { return saturate<i32>(i64{a} + b); }},
          {"v_sub_nc_u32 clamp", [](u32 a, u32 b) { return saturate<u32>(i64{a} - b); }},
          {"v_sub_nc_i32 clamp", [](i32 a, i32 b) { return saturate<i32>(i64{a} - b); }},
          {"v_subrev_nc_u32 clamp", [](u32 a, u32 b) { return saturate<u32>(i64{b} - a); }},
          {"v_add_co_u32", [](u32 a, u32 b) { return with_carry(u64{a} + b); }},
          {"v_sub_co_u32", [](u32 a, u32 b) { return with_carry(u64{a} - b); }},
          {"v_subrev_co_u32", [](u32 a, u32 b) { return with_carry(u64{b} - a); }},
          {"v_add_co_ci_u32", [](u32 a, u32 b, bool carry) { return with_carry(u64{a} + b + carry); }},
          {"v_sub_co_ci_u32", [](u32 a, u32 b, bool borrow) { return with_carry(u64{a} - b - borrow); }},
          {"v_subrev_co_ci_u32", [](u32 a, u32 b, bool borrow) { return with_carry(u64{b} - a - borrow); }},
          {"v_add3_u32", [](u32 a, u32 b, u32 c) { return a + b + c; }},
          {"v_xad_u32", [](u32 a, u32 b, u32 c) { return (a ^ b) + c; }},
          {"v_sad_u32", [](u32 a, u32 b, u32 c) { return most(a, b) - least(a, b) + c; }},
          {"v_lshl_add_u32", [](u32 a, u32 n, u32 c) { return (a << n % 32) + c; }},
          {"v_add_lshl_u32", [](u32 a, u32 b, u32 n) { return (a + b) << n % 32; }},

          {"v_mul_lo_u32", [](u32 a, u32 b) { return a * b; }},
          {"v_mul_hi_u32", [](u32 a, u32 b) { return u32(u64{a} * b >> 32); }},
          {"v_mul_hi_i32", [](i32 a, i32 b) { return i32(i64{a} * b >> 32); }},
          {"v_mul_u32_u24", [](u32 a, u32 b) { return u24(a) * u24(b); }},
          {"v_mul_i32_i24", [](u32 a, u32 b) { return u32(i24(a) * i24(b)); }},
          {"v_mul_hi_u32_u24", [](u32 a, u32 b) { return u32(u64{u24(a)} * u24(b) >> 32); }},
          {"v_mul_hi_i32_i24", [](u32 a, u32 b) { return u32(i24(a) * i24(b) >> 32); }},
          {"v_mad_u32_u24", [](u32 a, u32 b, u32 c) { return u24(a) * u24(b) + c; }},
          {"v_mad_i32_i24", [](u32 a, u32 b, u32 c) { return u32(i24(a) * i24(b) + c); }},
          {"v_mad_u64_u32", [](u32 a, u32 b, u64 c) { return Flagged{u64{a} * b + c, u64{a} * b + c < c}; }},
          {"v_mad_i64_i32",
           [](i32 a, i32 b, i64 c) {
             const __int128 sum = __int128{i64{a} * b} + c;
             return Flagged{i64(sum), sum < 0};
           }},
      });
}

void add_bitwise(Opcodes& opcodes) {
  add_vector(
      opcodes,
      {
          {"v_mov_b32", [](u32 a) { return a; }},
          {"v_cndmask_b32", [](u32 a, u32 b, bool second) { return second ? b : a; }},
          {"v_not_b32", [](u32 a) { return ~a; }},
          {"v_and_b32", [](u32 a, u32 b) { return a & b; }},
          {"v_or_b32", [](u32 a, u32 b) { return a | b; }},
          {"v_xor_b32", [](u32 a, u32 b) { return a ^ b; }},
          {"v_xnor_b32", [](u32 a, u32 b) { return ~(a ^ b); }},
          {"v_or3_b32", [](u32 a, u32 b, u32 c) { return a | b | c; }},
          {"v_xor3_b32", [](u32 a, u32 b, u32 c) { return a ^ b ^ c; }},
          {"v_and_or_b32", [](u32 a, u32 b, u32 c) { return (a & b) | c; }},
          {"v_lshl_or_b32", [](u32 a, u32 n, u32 c) { return a << n % 32 | c; }},
          {"v_lshlrev_b32", [](u32 n, u32 a) { return a << n % 32; }},
          {"v_lshrrev_b32", [](u32 n, u32 a) { return a >> n % 32; }},
          {"v_ashrrev_i32", [](u32 n, i32 a) { return a >> n % 32; }},
          {"v_lshlrev_b64", [](u32 n, u64 a) { return a << n % 64; }},
          {"v_lshrrev_b64", [](u32 n, u64 a) { return a >> n % 64; }},
          {"v_ashrrev_i64", [](u32 n, i64 a) { return a >> n % 64; }},
          {"v_alignbit_b32", [](u32 high, u32 low, u32 n) { return u32((u64{high} << 32 | low) >> n % 32); }},
          {"v_alignbyte_b32",
           [](u32 high, u32 low, u32 n) { return u32((u64{high} << 32 | low) >> n % 4 * 8); }},
          {"v_perm_b32", [](u32 high, u32 low, u32 selectors) { return permute(high, low, selectors); }},
          {"v_bfe_u32", [](u32 a, u32 offset, u32 width) { return bit_field(a, offset, width % 32); }},
          {"v_bfe_i32", [](i32 a, u32 offset, u32 width) { return bit_field(a, offset, width % 32); }},
          {"v_bfi_b32", [](u32 mask, u32 a, u32 b) { return (mask & a) | (~mask & b); }},
          {"v_bfm_b32", [](u32 width, u32 offset) { return ((1u << width % 32) - 1) << offset % 32; }},
          {"v_bfrev_b32", [](u32 a) { return __builtin_bitreverse32(a); }},
          {"v_clz_i32_u32", [](u32 a) { return leading_zeros(a); }},
          {"v_ctz_i32_b32", [](u32 a) { return trailing_zeros(a); }},
          {"v_cls_i32", [](i32 a) { return leading_sign_bits(a); }},
          {"v_bcnt_u32_b32", [](u32 a, u32 sum) { return std::popcount(a) + sum; }},
          {"v_mbcnt_lo_u32_b32",
           [](u32 a, u32 sum, LaneId lane) { return std::popcount(a & ~(~0u << lane.value)) + sum; }},
          {"v_mbcnt_hi_u32_b32", [](u32, u32 sum) { return sum; }},  // It counts lanes 32 and up.
      });
}

}  // namespace

void add_integer(Opcodes& opcodes) {
  add_arithmetic(opcodes);
  add_bitwise(opcodes);
  add_16_bit(opcodes);
  add_dots<8>(opcodes, "v_dot4_i32_iu8", "v_dot4_u32_u8");
  add_dots<4>(opcodes, "v_dot8_i32_iu4", "v_dot8_u32_u4");
  add_extremes<u32>(opcodes, "u32");
  add_extremes<i32>(opcodes, "i32");
  add_extremes<u16>(opcodes, "u16");
  add_extremes<i16>(opcodes, "i16");
}

}  // namespace rdna3
