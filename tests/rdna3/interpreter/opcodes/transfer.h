// How loads, stores and atomics move data between registers and memory, whichever memory that is.
#pragma once

#include <map>

#include "../wave.h"

namespace rdna3 {

// Where each active lane's access lies in host memory, once it has been checked.
using Pointers = std::array<u8*, kLanes>;

struct Format {
  enum Part { kWhole, kLowHalf, kHighHalf };  // A d16 load keeps the other half of its register.

  int registers() const { return (bytes + 3) / 4; }

  int bytes;
  Part part = kWhole;
  bool extends_sign = false;
};

void load(Wave& wave, const Pointers& pointers, Format format, int first_register);
void store(const Wave& wave, const Pointers& pointers, Format format, int first_register);

using Update = u32 (*)(u32 old, u32 value, u32 comparand);

struct Atomic {
  void run(Wave& wave, const Pointers& pointers) const;

  Update update;
  int value, comparand;  // Registers.
  int returned = -1;     // The register that gets the old value, if any.
};

// 32-bit atomics, by the names that LDS and global opcodes share.
const std::map<std::string, Update>& atomic_updates();
u32 compare_and_swap(u32 old, u32 value, u32 comparand);

}  // namespace rdna3
