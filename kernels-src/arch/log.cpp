#include "arch/log.h"

#include <cxxabi.h>

#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <string>

namespace lanewise {
namespace {

// From KernelName<&(void lanewise::f<lanewise::T>(Arguments))> or KernelName<&lanewise::f>, to f<T> or f.
std::string name_of(const std::type_info& kernel) {
  const std::unique_ptr<char, void (*)(void*)> demangled(
      abi::__cxa_demangle(kernel.name(), nullptr, nullptr, nullptr), std::free);
  if (!demangled) return kernel.name();
  std::string name = demangled.get();
  name.erase(0, name.find("lanewise::", name.find('<')));
  size_t end = 0;
  for (int nesting = 0; end < name.size(); ++end) {
    if (nesting == 0 && (name[end] == '(' || name[end] == '>')) break;
    nesting += (name[end] == '<') - (name[end] == '>');
  }
  name.resize(end);
  for (const std::string noise : {"lanewise::gpu::", "lanewise::"}) {
    for (size_t at; (at = name.find(noise)) != name.npos;) name.erase(at, noise.size());
  }
  return name;
}

}  // namespace

void log_choice(const char* op, const char* format, ...) {
  char text[512];
  va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(text, sizeof text, format, arguments);
  va_end(arguments);
  std::fprintf(stderr, "lanewise: %s: %s\n", op, text);  // One write, so that threads' lines stay whole.
}

void log_launch(const char* op, const std::type_info& kernel, int64_t blocks, int threads, int shared_bytes,
                int cluster_blocks) {
  const std::string cluster = cluster_blocks > 1 ? " cluster=" + std::to_string(cluster_blocks) : "";
  log_choice(op, "%s grid=%lld block=%d shared=%d%s", name_of(kernel).c_str(), static_cast<long long>(blocks),
             threads, shared_bytes, cluster.c_str());
}

}  // namespace lanewise
