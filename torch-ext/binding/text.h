// An op's `str` argument.
#pragma once

#include <memory>

#include "binding/argument.h"

#pragma GCC visibility push(hidden)
namespace lanewise::binding {

// Frees the handle, so an op calls this first. An op must not take a std::string instead, since torch's
// conversion to one (as of 2.13) leaks a copy on every call.
inline std::string take_text(StringHandle handle) {
  const std::unique_ptr<StringOpaque, decltype(&torch_delete_string)> owner(handle, torch_delete_string);
  size_t length;
  const char* data;
  TORCH_ERROR_CODE_CHECK(torch_string_length(handle, &length));
  TORCH_ERROR_CODE_CHECK(torch_string_c_str(handle, &data));
  return {data, length};
}

}  // namespace lanewise::binding
#pragma GCC visibility pop
