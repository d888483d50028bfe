// Vector comparisons, into a mask (v_cmp) or into EXEC (v_cmpx).
#include "predicates.h"
#include "vector_alu.h"

namespace rdna3 {
namespace {

void add_comparison(Opcodes& opcodes, const VectorOpcode& row) {
  opcodes["v_cmp_" + row.name] = row.decoder;
  opcodes["v_cmpx_" + row.name] = [decoder = row.decoder](Statement& statement) {
    statement.operands.insert(statement.operands.begin(), Operand::scalar(kExec));
    return decoder(statement);
  };
}

template <class T>
void add_predicates(Opcodes& opcodes, const std::string& type) {
  for_each_predicate<T>(
      [&](const std::string& name, auto test) { add_comparison(opcodes, {name + "_" + type, test}); });
}

// The bits of `classes`: signalling NaN, quiet NaN, then from -infinity through -0 and +0 to +infinity.
template <int kBits, int kFractionBits>
bool is_in_class(u32 bits, u32 classes) {
  constexpr u32 kSign = 1u << (kBits - 1), kNormal = 1u << kFractionBits, kInfinity = kSign - kNormal;
  const u32 size = bits & ~kSign;
  const int rank = (size > 0) + (size >= kNormal) + (size == kInfinity);
  const int position = size > kInfinity ? (size & kNormal / 2) != 0 : bits & kSign ? 5 - rank : 6 + rank;
  return classes >> position & 1;
}

}  // namespace

void add_compare(Opcodes& opcodes) {
  add_predicates<f16>(opcodes, "f16");
  add_predicates<f32>(opcodes, "f32");
  add_predicates<i16>(opcodes, "i16");
  add_predicates<u16>(opcodes, "u16");
  add_predicates<i32>(opcodes, "i32");
  add_predicates<u32>(opcodes, "u32");
  add_predicates<i64>(opcodes, "i64");
  add_predicates<u64>(opcodes, "u64");
  add_comparison(opcodes,
                 {"class_f32", [](f32 a, u32 classes) { return is_in_class<32, 23>(to_bits(a), classes); }});
  add_comparison(opcodes,
                 {"class_f16", [](f16 a, u16 classes) { return is_in_class<16, 10>(to_bits(a), classes); }});
}

}  // namespace rdna3
