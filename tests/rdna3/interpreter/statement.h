// One instruction as llvm-objdump prints it, split into a mnemonic, operands and modifiers.
#pragma once

#include <map>
#include <optional>
#include <string_view>
#include <vector>

#include "registers.h"

namespace rdna3 {

struct Operand {
  enum Kind { kVector, kScalar, kInteger, kReal, kOff };
  enum Half { kUnnamed, kLow, kHigh };

  static Operand scalar(int index) { return {.kind = kScalar, .index = index}; }

  bool is_register() const { return kind == kVector || kind == kScalar; }

  Kind kind = kOff;
  int index = 0, count = 1;  // Of registers.
  Half half = kUnnamed;      // v1.l or v1.h
  bool negated = false, absolute = false;
  i64 integer = 0;
  f32 real = 0;
};

// A decoder takes each modifier that it understands. One that is left over is an error.
struct Statement {
  Statement(std::string_view text, u64 address, u32 first_word);

  void expect_operands(size_t count) const;
  // The first register of operand `i`, which must be `count` vector registers.
  int vector_operand(size_t i, int count = 1) const;

  std::optional<std::string> take(const std::string& modifier);
  i64 take_integer(const std::string& modifier, i64 absent);
  std::vector<int> take_list(const std::string& modifier);  // name:[1,0,2]; empty when absent.
  u32 take_bits(const std::string& modifier, u32 absent);   // The same, with item i as bit i.

  std::string mnemonic;  // Without the suffix that names its encoding.
  std::vector<Operand> operands;
  std::map<std::string, std::string> modifiers;
  u64 address;
  u32 first_word;
  bool loads_first_operand = false;  // Set by the decoder: its value arrives after an s_waitcnt.
};

}  // namespace rdna3
