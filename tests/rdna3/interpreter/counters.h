// What one launch did, tallied as it runs. counts.py turns these tallies into the report's counts.
#pragma once

#include <map>
#include <vector>

#include "address_space.h"
#include "program.h"

namespace rdna3 {

class Counters {
 public:
  explicit Counters(const Program& program) : program_(program), tallies_(program.instructions.size()) {}

  void count_step(const Instruction* instruction, const Instruction* next) {
    ++tally(instruction).executed;
    if (next != instruction + 1) ++tally(instruction).jumps[next - program_.instructions.data()];
  }

  void count_lds_access(const Instruction* instruction, const Lanes& addresses, u32 mask, int bytes);
  // One instruction's reads of `width` bytes at each address. Lanes that name one address share a read.
  void count_reads(const AddressSpace& memory, std::span<u64> addresses, int width);

  // The members of a JSON object. An instruction is an array, in the order of counts.py's fields.
  std::string to_json() const;

 private:
  struct Tally {
    u64 executed = 0;
    u64 lds_cycles = 0, lds_conflict_cycles = 0;
    std::map<long, u64> jumps;  // By the target's position in the program.
  };

  struct Traffic {
    std::vector<u8> was_read;  // For each byte.
    std::map<int, u64> bytes_by_width;
  };

  Tally& tally(const Instruction* instruction) {
    return tallies_[instruction - program_.instructions.data()];
  }

  const Program& program_;
  std::vector<Tally> tallies_;
  std::map<const Region*, Traffic> traffic_;
};

}  // namespace rdna3
