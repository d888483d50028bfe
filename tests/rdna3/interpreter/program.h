// A kernel's instructions, decoded once into closures.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "registers.h"

namespace rdna3 {

struct Wave;
using Action = std::function<void(Wave&)>;

struct Instruction {
  Action run;
  RegisterSet uses;   // Read or written as it issues.
  RegisterSet fills;  // Written later, when its memory access returns.
  u64 address;        // In the code object.
  std::string text;
};

struct Program {
  // Decodes llvm-objdump's listing of a kernel that owns `vector_registers`. Faults with every instruction
  // that it does not understand, whether or not it would ever run.
  Program(const std::string& listing, int vector_registers);

  const Instruction* at(u64 address) const;

  std::vector<Instruction> instructions;
};

}  // namespace rdna3
