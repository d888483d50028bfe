#include "transfer.h"

namespace rdna3 {
namespace {

template <int kRegisters>
void load_words(Lanes* registers, const Pointers& pointers, u32 mask) {
  for_each_lane(mask, [&](int lane) {
    const auto words = read_unaligned<std::array<u32, kRegisters>>(pointers[lane]);
    for (int r = 0; r < kRegisters; ++r) registers[r][lane] = words[r];
  });
}

}  // namespace

void load(Wave& wave, const Pointers& pointers, Format format, int first_register) {
  Lanes* registers = &wave.v[first_register];
  if (format.bytes >= 4) {
    constexpr std::array kByWidth = {load_words<1>, load_words<2>, load_words<3>, load_words<4>};
    return kByWidth[format.registers() - 1](registers, pointers, wave.exec());
  }
  const u32 shift = format.part == Format::kHighHalf ? 16 : 0;
  const u32 written = format.part == Format::kWhole ? ~0u : 0xffffu << shift;
  for_each_lane(wave.exec(), [&](int lane) {
    u32 value = format.bytes == 1 ? *pointers[lane] : read_unaligned<u16>(pointers[lane]);
    if (format.extends_sign) value = bit_field(i32(value), 0, 8 * format.bytes);
    (*registers)[lane] = (value << shift & written) | ((*registers)[lane] & ~written);
  });
}

void store(const Wave& wave, const Pointers& pointers, Format format, int first_register) {
  const Lanes* registers = &wave.v[first_register];
  for_each_lane(wave.exec(), [&](int lane) {
    const u32 narrow = (*registers)[lane] >> (format.part == Format::kHighHalf ? 16 : 0);
    if (format.bytes == 1) *pointers[lane] = u8(narrow);
    if (format.bytes == 2) std::memcpy(pointers[lane], &narrow, 2);
    for (int r = 0; r < format.bytes / 4; ++r) std::memcpy(pointers[lane] + 4 * r, &registers[r][lane], 4);
  });
}

void Atomic::run(Wave& wave, const Pointers& pointers) const {
  for_each_lane(wave.exec(), [&](int lane) {
    if (u64(pointers[lane]) % sizeof(u32) != 0) throw Fault("misaligned atomic", lane);
    const u32 old = read_unaligned<u32>(pointers[lane]);
    const u32 updated = update(old, wave.v[value][lane], wave.v[comparand][lane]);
    std::memcpy(pointers[lane], &updated, sizeof(updated));
    if (returned >= 0) wave.v[returned][lane] = old;
  });
}

const std::map<std::string, Update>& atomic_updates() {
  static const std::map<std::string, Update> updates = {
      {"add_u32", [](u32 old, u32 value, u32) { return old + value; }},
      {"sub_u32", [](u32 old, u32 value, u32) { return old - value; }},
      {"inc_u32", [](u32 old, u32 limit, u32) { return old >= limit ? 0 : old + 1; }},
      {"dec_u32", [](u32 old, u32 limit, u32) { return old == 0 || old > limit ? limit : old - 1; }},
      {"min_u32", [](u32 old, u32 value, u32) { return least(old, value); }},
      {"max_u32", [](u32 old, u32 value, u32) { return most(old, value); }},
      {"min_i32", [](u32 old, u32 value, u32) { return u32(least<i32>(old, value)); }},
      {"max_i32", [](u32 old, u32 value, u32) { return u32(most<i32>(old, value)); }},
      {"and_b32", [](u32 old, u32 value, u32) { return old & value; }},
      {"or_b32", [](u32 old, u32 value, u32) { return old | value; }},
      {"xor_b32", [](u32 old, u32 value, u32) { return old ^ value; }},
      {"add_f32",
       [](u32 old, u32 value, u32) { return to_bits(from_bits<f32>(old) + from_bits<f32>(value)); }},
  };
  return updates;
}

u32 compare_and_swap(u32 old, u32 value, u32 comparand) { return old == comparand ? value : old; }

}  // namespace rdna3
