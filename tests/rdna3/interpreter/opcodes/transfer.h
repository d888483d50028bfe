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

struct NamedFormat {
  const char *name, *lds_name;
  Format format;
};

inline constexpr NamedFormat kLoads[] = {
    {"u8", "u8", {1}},
    {"i8", "i8", {1, Format::kWhole, true}},
    {"u16", "u16", {2}},
    {"i16", "i16", {2, Format::kWhole, true}},
    {"b32", "b32", {4}},
    {"b64", "b64", {8}},
    {"b96", "b96", {12}},
    {"b128", "b128", {16}},
    {"d16_u8", "u8_d16", {1, Format::kLowHalf}},
    {"d16_i8", "i8_d16", {1, Format::kLowHalf, true}},
    {"d16_b16", "u16_d16", {2, Format::kLowHalf}},
    {"d16_hi_u8", "u8_d16_hi", {1, Format::kHighHalf}},
    {"d16_hi_i8", "i8_d16_hi", {1, Format::kHighHalf, true}},
    {"d16_hi_b16", "u16_d16_hi", {2, Format::kHighHalf}},
};

inline constexpr NamedFormat kStores[] = {
    {"b8", "b8", {1}},
    {"b16", "b16", {2}},
    {"b32", "b32", {4}},
    {"b64", "b64", {8}},
    {"b96", "b96", {12}},
    {"b128", "b128", {16}},
    {"d16_hi_b8", "b8_d16_hi", {1, Format::kHighHalf}},
    {"d16_hi_b16", "b16_d16_hi", {2, Format::kHighHalf}},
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
