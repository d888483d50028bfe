// Scalar ALU operations, written like the vector ones. Here a bool is SCC, whether parameter or result.
#include "opcodes.h"
#include "predicates.h"
#include "signature.h"

namespace rdna3 {
namespace {

using ScalarSources = std::array<u64, Signature::kMaxSources>;
using ScalarFunction = Flagged<u64> (*)(const ScalarSources&);

Decoder scalar_decoder(const Signature& signature, ScalarFunction function) {
  return [=](Statement& statement) -> Action {
    std::vector<Operand>& operands = statement.operands;
    const bool reads_scc = signature.sources[signature.arity - 1].kind == Type::kFlag;
    const size_t arity = signature.arity - reads_scc;
    if (signature.has_value && operands.size() == arity) operands.push_back(operands[0]);  // It accumulates.
    statement.expect_operands(signature.has_value + arity);
    std::array<Uniform, Signature::kMaxSources> sources;
    for (size_t i = 0; i < arity; ++i)
      sources[i] = Uniform(operands[signature.has_value + i], signature.sources[i]);
    const int destination = signature.has_value ? operands[0].index : kNull;
    return [=, registers = signature.result.registers(), sets_scc = signature.has_flag](Wave& wave) {
      ScalarSources values;
      for (size_t i = 0; i < arity; ++i) values[i] = sources[i].read(wave);
      values[arity] = wave.scc;
      const auto [value, flag] = function(values);
      wave.write_scalar(destination, value, registers);
      if (sets_scc) wave.scc = flag;
    };
  };
}

struct ScalarOpcode {
  template <class F>
  ScalarOpcode(std::string name, F) : name(std::move(name)), decoder(decoder_for<F>(+F{})) {}

  template <class F, class R, class... Sources>
  static Decoder decoder_for(R (*)(Sources...)) {
    static constexpr Signature kSignature = Signature::of<R, Sources...>();
    return scalar_decoder(kSignature, [](const ScalarSources& values) {
      using Out = Outputs<R>;
      auto next = values.begin();
      const R result = std::apply(F{}, std::tuple{from_bits<Sources>(*next++)...});
      Flagged<u64> outputs{};
      if constexpr (Out::kHasValue) outputs.value = to_bits(Out::value(result));
      if constexpr (Out::kHasFlag) outputs.flag = Out::flag(result);
      return outputs;
    });
  }

  std::string name;
  Decoder decoder;
};

void add_rows(Opcodes& opcodes, std::initializer_list<ScalarOpcode> rows) {
  for (const ScalarOpcode& row : rows) opcodes.emplace(row.name, row.decoder);
}

template <class T>
Flagged<T> nonzero(T value) {
  return {value, value != 0};
}

Flagged<i32> with_overflow(i64 wide) { return {i32(wide), wide != i32(wide)}; }
u32 magnitude(u32 value) { return i32(value) < 0 ? -value : value; }

template <class U>
void add_bitwise(Opcodes& opcodes) {
  using S = std::make_signed_t<U>;
  constexpr u32 kBits = 8 * sizeof(U);
  const std::string n = std::to_string(kBits);
  add_rows(
      opcodes,
      {
          {"s_mov_b" + n, [](U a) { return a; }},
          {"s_cmov_b" + n, [](U a, U old, bool scc) { return scc ? a : old; }},
          {"s_cselect_b" + n, [](U a, U b, bool scc) { return scc ? a : b; }},
          {"s_not_b" + n, [](U a) { return nonzero(~a); }},
          {"s_and_b" + n, [](U a, U b) { return nonzero(a & b); }},
          {"s_or_b" + n, [](U a, U b) { return nonzero(a | b); }},
          {"s_xor_b" + n, [](U a, U b) { return nonzero(a ^ b); }},
          {"s_nand_b" + n, [](U a, U b) { return nonzero(~(a & b)); }},
          {"s_nor_b" + n, [](U a, U b) { return nonzero(~(a | b)); }},
          {"s_xnor_b" + n, [](U a, U b) { return nonzero(~(a ^ b)); }},
          {"s_and_not1_b" + n, [](U a, U b) { return nonzero(a & ~b); }},
          {"s_or_not1_b" + n, [](U a, U b) { return nonzero(a | ~b); }},
          {"s_lshl_b" + n, [](U a, u32 by) { return nonzero(a << by % kBits); }},
          {"s_lshr_b" + n, [](U a, u32 by) { return nonzero(a >> by % kBits); }},
          {"s_ashr_i" + n, [](S a, u32 by) { return nonzero(a >> by % kBits); }},
          {"s_bfe_u" + n, [](U a, u32 field) { return nonzero(bit_field(a, field, field >> 16 & 127)); }},
          {"s_bfe_i" + n, [](S a, u32 field) { return nonzero(bit_field(a, field, field >> 16 & 127)); }},
          {"s_bfm_b" + n,
           [](u32 width, u32 offset) { return ((U{1} << width % kBits) - 1) << offset % kBits; }},
          {"s_brev_b" + n, [](U a) { return U(__builtin_bitreverse64(a) >> (64 - kBits)); }},
          {"s_bcnt1_i32_b" + n, [](U a) { return nonzero(std::popcount(a)); }},
          {"s_bcnt0_i32_b" + n, [](U a) { return nonzero(std::popcount(~a)); }},
          {"s_ctz_i32_b" + n, [](U a) { return trailing_zeros(a); }},
          {"s_clz_i32_u" + n, [](U a) { return leading_zeros(a); }},
          {"s_bitset0_b" + n, [](u32 bit, U old) { return old & ~(U{1} << bit % kBits); }},
          {"s_bitset1_b" + n, [](u32 bit, U old) { return old | U{1} << bit % kBits; }},
          {"s_bitcmp0_b" + n, [](U a, u32 bit) { return (a >> bit % kBits & 1) == 0; }},
          {"s_bitcmp1_b" + n, [](U a, u32 bit) { return (a >> bit % kBits & 1) == 1; }},
      });
}

void add_arithmetic(Opcodes& opcodes) {
  add_rows(opcodes,
           {
               {"s_add_u32", [](u32 a, u32 b) { return with_carry(u64{a} + b); }},
               {"s_sub_u32", [](u32 a, u32 b) { return with_carry(u64{a} - b); }},
               {"s_addc_u32", [](u32 a, u32 b, bool carry) { return with_carry(u64{a} + b + carry); }},
               {"s_subb_u32", [](u32 a, u32 b, bool borrow) { return with_carry(u64{a} - b - borrow); }},
               {"s_add_i32", [](i32 a, i32 b) { return with_overflow(i64{a} + b); }},
               {"s_sub_i32", [](i32 a, i32 b) { return with_overflow(i64{a} - b); }},
               {"s_lshl1_add_u32", [](u32 a, u32 b) { return with_carry(u64{a} * 2 + b); }},
               {"s_lshl2_add_u32", [](u32 a, u32 b) { return with_carry(u64{a} * 4 + b); }},
               {"s_lshl3_add_u32", [](u32 a, u32 b) { return with_carry(u64{a} * 8 + b); }},
               {"s_lshl4_add_u32", [](u32 a, u32 b) { return with_carry(u64{a} * 16 + b); }},
               {"s_mul_i32", [](u32 a, u32 b) { return a * b; }},
               {"s_mul_hi_u32", [](u32 a, u32 b) { return u32(u64{a} * b >> 32); }},
               {"s_mul_hi_i32", [](i32 a, i32 b) { return i32(i64{a} * b >> 32); }},
               {"s_min_i32", [](i32 a, i32 b) { return Flagged{least(a, b), a < b}; }},
               {"s_min_u32", [](u32 a, u32 b) { return Flagged{least(a, b), a < b}; }},
               {"s_max_i32", [](i32 a, i32 b) { return Flagged{most(a, b), a >= b}; }},
               {"s_max_u32", [](u32 a, u32 b) { return Flagged{most(a, b), a >= b}; }},
               {"s_abs_i32", [](u32 a) { return nonzero(magnitude(a)); }},
               {"s_absdiff_i32", [](u32 a, u32 b) { return nonzero(magnitude(a - b)); }},
               {"s_cls_i32", [](i32 a) { return leading_sign_bits(a); }},
               {"s_sext_i32_i8", [](i32 a) { return i32{i8(a)}; }},
               {"s_sext_i32_i16", [](i32 a) { return i32{i16(a)}; }},
               {"s_movk_i32", [](i16 k) { return i32{k}; }},
               {"s_cmovk_i32", [](i16 k, i32 old, bool scc) { return scc ? i32{k} : old; }},
               {"s_addk_i32", [](i16 k, i32 old) { return with_overflow(i64{old} + k); }},
               {"s_mulk_i32", [](i16 k, u32 old) { return old * k; }},
               {"s_pack_ll_b32_b16", [](u32 a, u32 b) { return (a & 0xffff) | b << 16; }},
               {"s_pack_lh_b32_b16", [](u32 a, u32 b) { return (a & 0xffff) | (b & 0xffff0000); }},
               {"s_pack_hl_b32_b16", [](u32 a, u32 b) { return a >> 16 | b << 16; }},
               {"s_pack_hh_b32_b16", [](u32 a, u32 b) { return a >> 16 | (b & 0xffff0000); }},
           });
}

template <class T>
void add_predicates(Opcodes& opcodes, const std::string& type) {
  for_each_predicate<T>([&]<class Test>(const std::string& name, Test test) {
    add_rows(opcodes, {{"s_cmp_" + name + "_" + type, test}});
    if constexpr (std::is_integral_v<T> && sizeof(T) == 4) {
      using Immediate = std::conditional_t<std::is_signed_v<T>, i16, u16>;
      add_rows(opcodes, {{"s_cmpk_" + name + "_" + type, [](T a, Immediate k) { return Test{}(a, k); }}});
    }
  });
}

// gfx1151 has scalar floating point; gfx1100 does not, and its disassembler never prints these.
template <class T>
void add_floats(Opcodes& opcodes, const std::string& type) {
  constexpr auto fma = [](T a, T b, T c) { return fused(a, b, c); };
  add_rows(opcodes, {
                        {"s_add_" + type, [](T a, T b) -> T { return a + b; }},
                        {"s_sub_" + type, [](T a, T b) -> T { return a - b; }},
                        {"s_mul_" + type, [](T a, T b) -> T { return a * b; }},
                        {"s_min_" + type, [](T a, T b) { return least(a, b); }},
                        {"s_max_" + type, [](T a, T b) { return most(a, b); }},
                        {"s_fmac_" + type, fma},
                        {"s_fmamk_" + type, fma},
                        {"s_fmaak_" + type, fma},
                        {"s_floor_" + type, [](T a) -> T { return std::floor(f32(a)); }},
                        {"s_ceil_" + type, [](T a) -> T { return std::ceil(f32(a)); }},
                        {"s_trunc_" + type, [](T a) -> T { return std::trunc(f32(a)); }},
                        {"s_rndne_" + type, [](T a) -> T { return std::nearbyint(f32(a)); }},
                    });
  add_predicates<T>(opcodes, type);
}

void add_conversions(Opcodes& opcodes) {
  add_rows(opcodes, {
                        {"s_cvt_f32_i32", [](i32 a) { return f32(a); }},
                        {"s_cvt_f32_u32", [](u32 a) { return f32(a); }},
                        {"s_cvt_i32_f32", [](f32 a) { return saturate<i32>(a); }},
                        {"s_cvt_u32_f32", [](f32 a) { return saturate<u32>(a); }},
                        {"s_cvt_f16_f32", [](f32 a) { return f16(a); }},
                        {"s_cvt_f32_f16", [](f16 a) { return f32(a); }},
                        {"s_cvt_hi_f32_f16", [](Pair<f16> a) { return f32(a.high); }},
                        {"s_cvt_pk_rtz_f16_f32",
                         [](f32 a, f32 b) { return Pair<f16>{truncate_to_f16(a), truncate_to_f16(b)}; }},
                    });
}

// s_OP_saveexec is s_OP into EXEC, with EXEC as its second source, and keeps the old EXEC.
void add_saveexec(Opcodes& opcodes, const std::string& operation) {
  opcodes["s_" + operation + "_saveexec_b32"] =
      [plain = opcodes.at("s_" + operation + "_b32")](Statement& statement) {
        statement.expect_operands(2);
        Statement inner = statement;
        inner.operands = {Operand::scalar(kExec), statement.operands[1], Operand::scalar(kExec)};
        return [update = plain(inner), saved = statement.operands[0].index](Wave& wave) {
          const u32 old = wave.exec();
          update(wave);
          wave.write_scalar(saved, old);
        };
      };
}

}  // namespace

void add_scalar(Opcodes& opcodes) {
  add_bitwise<u32>(opcodes);
  add_bitwise<u64>(opcodes);
  add_arithmetic(opcodes);
  add_predicates<i32>(opcodes, "i32");
  add_predicates<u32>(opcodes, "u32");
  add_predicates<u64>(opcodes, "u64");
  add_floats<f32>(opcodes, "f32");
  add_floats<f16>(opcodes, "f16");
  add_conversions(opcodes);
  for (const char* operation : {"and", "or", "xor", "nand", "nor", "xnor", "and_not1", "or_not1"}) {
    add_saveexec(opcodes, operation);
  }
}

}  // namespace rdna3
