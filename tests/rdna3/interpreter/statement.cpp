#include "statement.h"

#include <cstdlib>

namespace rdna3 {
namespace {

bool strip(std::string_view& text, std::string_view prefix, std::string_view suffix = "") {
  if (text.size() < prefix.size() + suffix.size() || !text.starts_with(prefix) || !text.ends_with(suffix)) {
    return false;
  }
  text = text.substr(prefix.size(), text.size() - prefix.size() - suffix.size());
  return true;
}

// Splits at commas and spaces, but not inside brackets.
std::vector<std::string_view> split_words(std::string_view text) {
  std::vector<std::string_view> words;
  size_t start = 0;
  int depth = 0;
  for (size_t i = 0; i <= text.size(); ++i) {
    const char c = i < text.size() ? text[i] : ' ';
    depth += (c == '[' || c == '(') - (c == ']' || c == ')');
    if (depth == 0 && (c == ' ' || c == ',')) {
      if (i > start) words.push_back(text.substr(start, i - start));
      start = i + 1;
    }
  }
  return words;
}

bool parse_number(const std::string& word, Operand& operand) {
  char* end = nullptr;
  if (word.find('.') == std::string::npos) {
    operand.kind = Operand::kInteger;
    operand.integer = i64(std::strtoull(word.c_str(), &end, 0));
  } else {
    operand.kind = Operand::kReal;
    operand.real = std::strtof(word.c_str(), &end);
  }
  return !word.empty() && *end == '\0';
}

bool parse_register(const std::string& word, Operand& operand) {
  static const std::map<std::string, std::pair<int, int>> kNamed = {
      {"vcc_lo", {kVcc, 1}},   {"vcc_hi", {kVcc + 1, 1}},   {"vcc", {kVcc, 2}},   {"null", {kNull, 1}},
      {"exec_lo", {kExec, 1}}, {"exec_hi", {kExec + 1, 1}}, {"exec", {kExec, 2}}, {"m0", {kM0, 1}}};
  if (const auto named = kNamed.find(word); named != kNamed.end()) {
    operand.kind = Operand::kScalar;
    std::tie(operand.index, operand.count) = named->second;
    return true;
  }
  if (!word.starts_with('v') && !word.starts_with('s')) return false;
  operand.kind = word[0] == 'v' ? Operand::kVector : Operand::kScalar;
  int last = 0, length = 0;
  if (std::sscanf(&word[1], "[%d:%d]%n", &operand.index, &last, &length) == 2) {
    operand.count = last - operand.index + 1;
  } else {
    std::sscanf(&word[1], "%d%n", &operand.index, &length);
  }
  return length > 0 && size_t(length) + 1 == word.size();
}

std::optional<Operand> parse_operand(std::string_view word) {
  Operand operand;
  strip(word, "lit(", ")");  // A literal that could have been an inline constant.
  if (word == "off" || parse_number(std::string(word), operand)) return operand;
  operand.negated = strip(word, "-") || strip(word, "neg(", ")");
  operand.absolute = strip(word, "|", "|");
  if (strip(word, "", ".l")) operand.half = Operand::kLow;
  if (strip(word, "", ".h")) operand.half = Operand::kHigh;
  const std::string bare(word);
  if (parse_number(bare, operand) || parse_register(bare, operand)) return operand;
  return std::nullopt;
}

}  // namespace

Statement::Statement(std::string_view text, u64 address, u32 first_word)
    : address(address), first_word(first_word) {
  std::vector<std::string_view> words = split_words(text);
  for (const char* encoding : {"_dpp", "_e32", "_e64"}) strip(words.at(0), "", encoding);
  mnemonic = words[0];
  for (size_t i = 1; i < words.size(); ++i) {
    if (const auto operand = parse_operand(words[i])) {
      operands.push_back(*operand);
    } else {  // name, name:value or name(value)
      const std::string_view name = words[i].substr(0, words[i].find_first_of(":("));
      std::string_view value = words[i].substr(name.size());
      strip(value, ":") || strip(value, "(", ")");
      modifiers.emplace(name, value);
    }
  }
}

void Statement::expect_operands(size_t count) const {
  if (operands.size() != count) throw Fault(format("expected %zu known operands", count));
}

int Statement::vector_operand(size_t i, int count) const {
  if (i >= operands.size() || operands[i].kind != Operand::kVector || operands[i].count != count ||
      operands[i].negated || operands[i].absolute) {
    throw Fault(format("operand %zu is not %d plain vector registers", i, count));
  }
  return operands[i].index;
}

std::optional<std::string> Statement::take(const std::string& modifier) {
  auto node = modifiers.extract(modifier);
  return node ? std::optional(node.mapped()) : std::nullopt;
}

i64 Statement::take_integer(const std::string& modifier, i64 absent) {
  const auto value = take(modifier);
  return value ? std::stoll(*value, nullptr, 0) : absent;
}

std::vector<int> Statement::take_list(const std::string& modifier) {
  std::vector<int> items;
  for (const char c : take(modifier).value_or("")) {
    if (c >= '0' && c <= '9') items.push_back(c - '0');  // Every list holds single digits.
  }
  return items;
}

u32 Statement::take_bits(const std::string& modifier, u32 absent) {
  const std::vector<int> items = take_list(modifier);
  u32 bits = 0;
  for (size_t i = 0; i < items.size(); ++i) bits |= items[i] << i;
  return items.empty() ? absent : bits;
}

}  // namespace rdna3
