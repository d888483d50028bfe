// Lists of tensors that Python has handed over once, and then names by a number.
// Handing over thousands of tensors costs more than stepping them does, if they are small.
#pragma once

#include <memory>

#include "argument.h"

#pragma GCC visibility push(hidden)  // As torch's stable types are.
namespace lanewise::binding {

using Tensors = std::vector<Tensor>;

std::shared_ptr<const Tensors> held_tensors(int64_t id);

}  // namespace lanewise::binding
#pragma GCC visibility pop
