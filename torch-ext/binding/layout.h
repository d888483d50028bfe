// Brings a tensor to the layout that a kernel asks for: in place when it has that layout, else by a copy.
#pragma once

#include "binding/call.h"

namespace lanewise::binding {

inline constexpr int64_t kVectorBytes = 16;

inline bool is_aligned(const void* data, int64_t bytes) {
  return reinterpret_cast<uintptr_t>(data) % bytes == 0;
}

// CPU kernels accept unaligned weights. They must: weights mapped from a safetensors file are aligned to only
// 8 bytes, and a copy would cost far more than the call.
inline int64_t weight_alignment(const Call& call, const Argument& weight) {
  return call.on_gpu() ? kVectorBytes : element_bytes(weight.dtype);
}

inline Tensor restrided(const Tensor& tensor, Sizes sizes, Sizes strides) {
  AtenTensorHandle handle;
  TORCH_ERROR_CODE_CHECK(aoti_torch__reinterpret_tensor(tensor.get(), static_cast<int64_t>(sizes.size()),
                                                        sizes.data(), strides.data(), 0, &handle));
  return Tensor(handle);
}

template <class T = void>
const T* contiguous(Call& call, const Argument& argument, int64_t alignment) {
  const void* data = argument.data();
  if (!argument.tensor.is_contiguous() || !is_aligned(data, alignment)) {
    const Tensor copy = call.keep(call.empty(argument.sizes, argument.dtype));
    copy_into(copy, argument.tensor);
    data = copy.const_data_ptr();
  }
  return static_cast<const T*>(data);
}

// Whether the dimensions from `inner_dim` on form contiguous rows, each of which starts at an aligned
// address.
inline bool has_aligned_rows(const Argument& argument, int inner_dim, int64_t alignment) {
  const int64_t bytes = element_bytes(argument.dtype);
  int64_t run = 1;
  for (int dim = argument.dims() - 1; dim >= 0; --dim) {
    if (argument.sizes[dim] == 1) continue;
    if (dim >= inner_dim ? argument.strides[dim] != run : argument.strides[dim] * bytes % alignment != 0) {
      return false;
    }
    run *= argument.sizes[dim];
  }
  return is_aligned(argument.data(), alignment);
}

// The argument if it has aligned rows, or else a copy that does. `alignment` must divide a row's bytes. A
// broadcast dimension stays broadcast, so experts that share storage cost the memory of one.
inline Argument aligned_rows(Call& call, const Argument& argument, int inner_dim, int64_t alignment) {
  if (has_aligned_rows(argument, inner_dim, alignment)) return argument;
  Shape distinct = argument.sizes.vec();
  for (int dim = 0; dim < inner_dim; ++dim) {
    if (argument.strides[dim] == 0) distinct[dim] = 1;
  }
  const Tensor copy = call.empty(distinct, argument.dtype);
  copy_into(copy, restrided(argument.tensor, distinct, argument.strides));
  Shape strides = copy.strides().vec();
  for (int dim = 0; dim < inner_dim; ++dim) {
    if (argument.strides[dim] == 0) strides[dim] = 0;
  }
  return Argument(argument.name, call.keep(restrided(copy, argument.sizes, strides)));
}

// torch lets a dimension of size 1 have any stride, so `row_length` is returned in its place.
inline int64_t stride_of(const Argument& argument, int dim, int64_t row_length) {
  return argument.sizes[dim] == 1 ? row_length : argument.strides[dim];
}

inline int64_t row_count(const Argument& argument) {
  int64_t count = 1;
  for (int dim = 0; dim < argument.dims() - 1; ++dim) count *= argument.sizes[dim];
  return count;
}

// The one stride that steps through all the leading dimensions, if there is one.
inline std::optional<int64_t> row_stride(const Argument& argument) {
  int64_t stride = argument.size(-1), rows = 1;
  for (int dim = argument.dims() - 2; dim >= 0; --dim) {
    if (argument.sizes[dim] == 1) continue;
    if (rows == 1) stride = argument.strides[dim];
    if (argument.strides[dim] != stride * rows) return std::nullopt;
    rows *= argument.sizes[dim];
  }
  return stride;
}

struct Rows {
  const void* data;
  int64_t stride;  // In elements.
};

// [..., length] as a matrix whose rows start on 16-byte boundaries, with zeros up to a multiple of 8.
inline Rows vector_rows(Call& call, const Argument& argument) {
  const int64_t length = argument.size(-1), padded = round_up(length, 8);
  const std::optional<int64_t> stride = row_stride(argument);
  if (length == padded && stride && has_aligned_rows(argument, argument.dims() - 1, kVectorBytes)) {
    return {argument.data(), *stride};
  }
  const Tensor copy = call.keep(call.empty(argument.shape_with(1, {padded}), argument.dtype));
  if (length != padded) zeroed(copy);
  copy_into(restrided(copy, argument.sizes, copy.strides()), argument.tensor);
  return {copy.const_data_ptr(), padded};
}

// A small float argument of a known shape, such as a bias.
inline Floats floats(Call& call, const char* name, const OptionalTensor& tensor, Sizes shape,
                     const char* meaning) {
  if (!tensor) return {};
  const Argument argument = call.argument(name, *tensor);
  const DType dtype = call.float_dtype(argument);
  call.check_shape(argument, shape, meaning);
  return {contiguous(call, argument, size_of(dtype)), dtype};
}

// For kernels that read a float argument in their inner loops. One that is not f32 is converted.
inline const float* f32_values(Call& call, const Argument& argument, int64_t alignment = sizeof(float)) {
  if (call.float_dtype(argument) == DType::kF32) return contiguous<float>(call, argument, alignment);
  const Tensor copy = call.keep(call.empty(argument.sizes, torch_dtype(DType::kF32)));
  copy_into(copy, argument.tensor);
  return static_cast<const float*>(copy.const_data_ptr());
}

inline Indices indices(Call& call, const Argument& argument) {
  const bool is_int64 = argument.dtype == torch_int64();
  call.check(is_int64 || argument.dtype == torch_int32(), argument, " must be int32 or int64");
  return {contiguous(call, argument, element_bytes(argument.dtype)), is_int64};
}

}  // namespace lanewise::binding
