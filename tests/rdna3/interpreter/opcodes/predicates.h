// The comparisons that scalar and vector opcodes share.
#pragma once

#include <string>

#include "../numbers.h"

namespace rdna3 {

// Calls add(name, function) for each comparison of two T.
template <class T, class Add>
void for_each_predicate(Add add) {
  add("lt", [](T a, T b) { return a < b; });
  add("le", [](T a, T b) { return a <= b; });
  add("eq", [](T a, T b) { return a == b; });
  add("ge", [](T a, T b) { return a >= b; });
  add("gt", [](T a, T b) { return a > b; });
  constexpr auto less_or_greater = [](T a, T b) { return a < b || a > b; };
  add("lg", less_or_greater);
  if constexpr (std::is_integral_v<T>) {
    add("ne", less_or_greater);
  } else {
    add("nlt", [](T a, T b) { return !(a < b); });
    add("nle", [](T a, T b) { return !(a <= b); });
    add("neq", [](T a, T b) { return !(a == b); });
    add("nge", [](T a, T b) { return !(a >= b); });
    add("ngt", [](T a, T b) { return !(a > b); });
    add("nlg", [](T a, T b) { return !(a < b || a > b); });
    add("o", [](T a, T b) { return a == a && b == b; });
    add("u", [](T a, T b) { return a != a || b != b; });
  }
}

}  // namespace rdna3
