#include "shuffle.h"

namespace rdna3 {
namespace {

constexpr int kRow = 16;

// Where lane i of a row of 16 reads from. Outside the row there is nothing.
const std::map<std::string, int (*)(int i, int n)> kRowPatterns = {
    {"row_shl", [](int i, int n) { return i + n; }},
    {"row_shr", [](int i, int n) { return i - n; }},
    {"row_ror", [](int i, int n) { return (i - n + kRow) % kRow; }},
    {"row_share", [](int, int n) { return n; }},
    {"row_xmask", [](int i, int n) { return i ^ n; }},
    {"row_mirror", [](int i, int) { return i ^ 15; }},
    {"row_half_mirror", [](int i, int) { return i ^ 7; }},
};

std::optional<Shuffle> take_row_pattern(Statement& statement) {
  for (const auto& [name, pattern] : kRowPatterns) {
    const auto value = statement.take(name);
    if (!value) continue;
    return Shuffle::from([&](int lane) {
      const int i = pattern(lane % kRow, std::atoi(value->c_str()));
      return i < 0 || i >= kRow ? Shuffle::kNoLane : lane / kRow * kRow + i;
    });
  }
  return std::nullopt;
}

std::optional<Shuffle> take_group_pattern(Statement& statement, const std::string& name) {
  const std::vector<int> picks = statement.take_list(name);
  if (picks.empty()) return std::nullopt;
  return Shuffle::from([&](int lane) { return lane - lane % picks.size() + picks[lane % picks.size()]; });
}

}  // namespace

std::optional<Shuffle> take_dpp(Statement& statement) {
  if (statement.modifiers.empty()) return std::nullopt;
  if (auto dpp8 = take_group_pattern(statement, "dpp8")) {
    dpp8->reads_inactive = statement.take_integer("fi", 0);
    return dpp8;
  }
  auto dpp = take_group_pattern(statement, "quad_perm");
  if (!dpp) dpp = take_row_pattern(statement);
  if (!dpp) return std::nullopt;
  dpp->reads_inactive = statement.take_integer("fi", 0);
  dpp->missing_reads_zero = statement.take_integer("bound_ctrl", 0);
  const i64 rows = statement.take_integer("row_mask", 0xf), banks = statement.take_integer("bank_mask", 0xf);
  dpp->enabled = 0;
  for (int lane = 0; lane < kLanes; ++lane)
    dpp->enabled |= u32(rows >> lane / kRow & banks >> lane / 4 % 4 & 1) << lane;
  return dpp;
}

}  // namespace rdna3
