// The state of one wave, and what it shares with its block.
#pragma once

#include <span>

#include "address_space.h"
#include "counters.h"
#include "scoreboard.h"

namespace rdna3 {

struct Shared {
  const Program& program;
  u64 image_address;  // Where the code object's address 0 lies.
  const AddressSpace& memory;
  std::span<u8> lds;
  Counters* counters;  // Null unless the launch is being counted.
};

struct Wave {
  enum State { kRunning, kAtBarrier, kEnded };

  u32 exec() const { return s[kExec]; }

  u64 read_scalar(int index, int count = 1) const {
    return count == 1 ? s[index] : s[index] | u64{s[index + 1]} << 32;
  }

  void write_scalar(int index, u64 value, int count = 1) {
    if (index == kNull) return;
    s[index] = u32(value);
    if (count == 2) s[index + 1] = u32(value >> 32);
  }

  std::array<Lanes, kVectorRegisters> v;
  std::array<u32, kScalarRegisters> s;
  bool scc;
  State state;
  const Instruction *current, *next;
  Scoreboard scoreboard;
  int vector_registers;     // How many the kernel owns.
  std::vector<u8> scratch;  // Each lane's private memory in turn.
  const Shared* shared;
};

}  // namespace rdna3
