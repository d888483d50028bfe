// For the tensors that an op writes, or whose address a graph keeps. A copy could not stand in for them.
#pragma once

#include "binding/call.h"

namespace lanewise::binding {

inline Argument in_place(const Call& call, const char* name, const Tensor& tensor, TorchDType dtype,
                         Sizes shape, const char* meaning) {
  const Argument argument = call.argument(name, tensor);
  call.check_dtype(argument, dtype);
  call.check_shape(argument, shape, meaning);
  call.check(tensor.is_contiguous(), argument, " must be contiguous");
  return argument;
}

}  // namespace lanewise::binding
