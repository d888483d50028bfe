#include "counters.h"

#include <algorithm>

namespace rdna3 {
namespace {

constexpr int kBanks = 32, kBankBytes = 4;

template <class T>
void drop_repeats(std::vector<T>& values) {
  std::ranges::sort(values);
  values.erase(std::unique(values.begin(), values.end()), values.end());
}

template <class Key>
std::string json_pairs(const std::map<Key, u64>& counts) {
  std::string pairs;
  for (const auto& [key, count] : counts)
    pairs += format("%s[%ld,%lu]", pairs.empty() ? "" : ",", long(key), count);
  return "[" + pairs + "]";
}

}  // namespace

// A pass serves as many neighbouring lanes as could fill every bank once. It takes a cycle for each different
// word that its busiest bank is asked for.
void Counters::count_lds_access(const Instruction* instruction, const Lanes& addresses, u32 mask, int bytes) {
  const int lanes_per_pass = kBanks * kBankBytes / std::max<int>(std::bit_ceil(u32(bytes)), kBankBytes);
  std::vector<u32> words;
  for (int first = 0; first < kLanes; first += lanes_per_pass) {
    words.clear();
    for (int lane = first; lane < first + lanes_per_pass; ++lane) {
      if (!has_lane(mask, lane)) continue;
      const u32 last = (addresses[lane] + bytes - 1) / kBankBytes;
      for (u32 word = addresses[lane] / kBankBytes; word <= last; ++word) words.push_back(word);
    }
    if (words.empty()) continue;
    drop_repeats(words);
    std::array<int, kBanks> demand{};
    for (const u32 word : words) ++demand[word % kBanks];
    const int cycles = std::ranges::max(demand);
    tally(instruction).lds_cycles += cycles;
    tally(instruction).lds_conflict_cycles += cycles - 1;
  }
}

void Counters::count_reads(const AddressSpace& memory, std::vector<u64> addresses, int width) {
  drop_repeats(addresses);
  for (const u64 address : addresses) {
    const Region* region = memory.find(address, width, false);
    Traffic& traffic = traffic_[region];
    traffic.was_read.resize(region->extent);
    std::fill_n(traffic.was_read.begin() + (address - region->base), width, true);
    traffic.bytes_by_width[width] += width;
  }
}

std::string Counters::to_json() const {
  std::string instructions, tensors;
  for (size_t i = 0; i < tallies_.size(); ++i) {
    const Tally& tally = tallies_[i];
    if (tally.executed == 0) continue;
    std::string text = program_.instructions[i].text;
    std::erase(text, '"');
    instructions += format(
        R"(%s{"position":%zu,"text":"%s","executed":%lu,"lds_cycles":%lu,"lds_conflict_cycles":%lu,"jumps":%s})",
        instructions.empty() ? "" : ",", i, text.c_str(), tally.executed, tally.lds_cycles,
        tally.lds_conflict_cycles, json_pairs(tally.jumps).c_str());
  }
  for (const auto& [region, traffic] : traffic_) {
    tensors += format(R"(%s{"address":%lu,"label":"%s","distinct_bytes":%ld,"bytes_by_width":%s})",
                      tensors.empty() ? "" : ",", region->base, region->label.c_str(),
                      std::ranges::count(traffic.was_read, true), json_pairs(traffic.bytes_by_width).c_str());
  }
  return format(R"("instructions":[%s],"reads":[%s])", instructions.c_str(), tensors.c_str());
}

}  // namespace rdna3
