// LANEWISE_LOG=1: a line on standard error for each choice of kernel. Call these only if a context has a
// `logged_op`, which is `op` here.
#pragma once

#include <cstdint>
#include <typeinfo>

namespace lanewise {

__attribute__((cold, format(printf, 2, 3))) void log_choice(const char* op, const char* format, ...);

// The name of this type spells out a kernel, with its template arguments.
template <auto kKernel>
struct KernelName {};

// `kernel` is typeid(KernelName<...>).
__attribute__((cold)) void log_launch(const char* op, const std::type_info& kernel, int64_t blocks,
                                      int threads, int shared_bytes, int cluster_blocks = 1);

}  // namespace lanewise
