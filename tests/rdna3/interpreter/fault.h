// What the interpreter throws when a kernel does something that a card would refuse or get wrong.
#pragma once

#include <cstdarg>
#include <cstdio>
#include <stdexcept>
#include <string>

namespace rdna3 {

[[gnu::format(printf, 1, 2)]] inline std::string format(const char* pattern, ...) {
  va_list arguments, again;
  va_start(arguments, pattern);
  va_copy(again, arguments);
  std::string text(std::vsnprintf(nullptr, 0, pattern, arguments), '\0');
  std::vsnprintf(text.data(), text.size() + 1, pattern, again);
  va_end(again);
  va_end(arguments);
  return text;
}

struct Fault : std::runtime_error {
  static constexpr int kWholeWave = -1;

  explicit Fault(const std::string& what, int lane = kWholeWave) : std::runtime_error(what), lane(lane) {}

  int lane;
};

}  // namespace rdna3
