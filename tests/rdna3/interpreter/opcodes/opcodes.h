// The opcode table. Each family adds its rows.
#pragma once

#include <unordered_map>

#include "../program.h"
#include "../statement.h"

namespace rdna3 {

// Checks a statement's operands, takes its modifiers, and returns what running it does.
using Decoder = std::function<Action(Statement&)>;

// By mnemonic. Where a modifier changes the operation itself, the two make a key: "v_sub_nc_u32 clamp".
using Opcodes = std::unordered_map<std::string, Decoder>;

void add_control(Opcodes& opcodes);
void add_scalar(Opcodes& opcodes);
void add_integer(Opcodes& opcodes);
void add_float(Opcodes& opcodes);
void add_compare(Opcodes& opcodes);
void add_cross_lane(Opcodes& opcodes);
void add_wmma(Opcodes& opcodes);
void add_global_memory(Opcodes& opcodes);
void add_lds(Opcodes& opcodes);

}  // namespace rdna3
