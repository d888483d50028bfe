#include "program.h"

#include <algorithm>
#include <sstream>

#include "opcodes/opcodes.h"
#include "wave.h"

namespace rdna3 {
namespace {

const Opcodes& all_opcodes() {
  static const Opcodes opcodes = [] {
    Opcodes all;
    for (const auto add : {add_control, add_scalar, add_integer, add_float, add_compare, add_cross_lane,
                           add_wmma, add_global_memory, add_lds}) {
      add(all);
    }
    return all;
  }();
  return opcodes;
}

const Decoder& find_decoder(Statement& statement) {
  const Opcodes& opcodes = all_opcodes();
  for (const auto& [name, value] : statement.modifiers) {
    const auto variant = opcodes.find(statement.mnemonic + " " + name + (value.empty() ? "" : ":" + value));
    if (variant != opcodes.end()) {
      statement.take(std::string(name));
      return variant->second;
    }
  }
  const auto plain = opcodes.find(statement.mnemonic);
  if (plain == opcodes.end()) throw Fault("unknown opcode " + statement.mnemonic);
  return plain->second;
}

Action decode_statement(Statement& statement, int vector_registers, Instruction& instruction) {
  Action action = find_decoder(statement)(statement);
  if (!statement.modifiers.empty()) throw Fault("unknown modifier " + statement.modifiers.begin()->first);
  for (size_t i = 0; i < statement.operands.size(); ++i) {
    const Operand& operand = statement.operands[i];
    if (!operand.is_register()) continue;
    const bool vector = operand.kind == Operand::kVector;
    if (vector && operand.index + operand.count > vector_registers) {
      throw Fault(format("the kernel owns only %d vector registers", vector_registers));
    }
    RegisterSet& set = i == 0 && statement.loads_first_operand ? instruction.fills : instruction.uses;
    set.add(vector, operand.index, operand.count);
  }
  return action;
}

// Both halves of a VOPD pair read their sources before either writes, so X's result is held back.
Action dual_issue(Action x, int x_result, Action y) {
  return [=](Wave& wave) {
    Lanes held = wave.v[x_result];
    x(wave);
    std::swap(held, wave.v[x_result]);
    y(wave);
    wave.v[x_result] = held;
  };
}

Action decode(Instruction& instruction, u32 first_word, int vector_registers) {
  const std::string& text = instruction.text;
  const size_t separator = text.find(" :: ");
  if (separator == std::string::npos) {
    Statement statement(text, instruction.address, first_word);
    return decode_statement(statement, vector_registers, instruction);
  }
  const auto single = [&](const std::string& dual) {
    return Statement("v_" + dual.substr(std::size("v_dual_") - 1), instruction.address, first_word);
  };
  Statement x = single(text.substr(0, separator)), y = single(text.substr(separator + 4));
  return dual_issue(decode_statement(x, vector_registers, instruction), x.vector_operand(0),
                    decode_statement(y, vector_registers, instruction));
}

}  // namespace

Program::Program(const std::string& listing, int vector_registers) {
  std::map<std::string, std::string> errors;  // One example of each.
  std::istringstream lines(listing);
  for (std::string line; std::getline(lines, line);) {
    // "\tv_mov_b32_e32 v1, 0    // 000000001A00: 7E020280"
    const size_t comment = line.find("//");
    if (!line.starts_with('\t') || comment == std::string::npos) continue;
    Instruction& instruction = instructions.emplace_back();
    instruction.text = line.substr(1, line.find_last_not_of(' ', comment - 1));
    u32 first_word = 0;
    std::sscanf(&line[comment], "// %lx: %x", &instruction.address, &first_word);
    try {
      instruction.run = decode(instruction, first_word, vector_registers);
    } catch (const Fault& fault) {
      errors.emplace(fault.what(), instruction.text);
    }
  }
  std::string message;
  for (const auto& [error, text] : errors) message += format("\n  %s, in `%s`", error.c_str(), text.c_str());
  if (!errors.empty()) throw Fault("cannot decode:" + message);
  if (instructions.empty()) throw Fault("llvm-objdump listed no instructions");
  const Action overrun = [](Wave&) { throw Fault("ran past the end of the kernel"); };
  instructions.push_back({.run = overrun, .address = ~u64{0}, .text = "s_code_end"});
}

const Instruction* Program::at(u64 address) const {
  const auto found = std::ranges::lower_bound(instructions, address, {}, &Instruction::address);
  if (found->address != address) throw Fault(format("jump to %#lx, which is not in the kernel", address));
  return &*found;
}

}  // namespace rdna3
