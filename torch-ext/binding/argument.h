// A tensor as the binding sees it, and the words that error messages use for one.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <cstdio>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "arch/types.h"

#pragma GCC visibility push(hidden)  // As torch's stable types are.
namespace lanewise::binding {

using Tensor = torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;
using Sizes = torch::headeronly::IntHeaderOnlyArrayRef;
using Shape = std::vector<int64_t>;

// torch's code for a dtype. Unlike ScalarType, it can hold the dtypes that are newer than our ABI version.
enum class TorchDType : int32_t {};

inline TorchDType torch_bool() { return TorchDType{aoti_torch_dtype_bool()}; }
inline TorchDType torch_uint8() { return TorchDType{aoti_torch_dtype_uint8()}; }
inline TorchDType torch_int32() { return TorchDType{aoti_torch_dtype_int32()}; }
inline TorchDType torch_int64() { return TorchDType{aoti_torch_dtype_int64()}; }

inline TorchDType torch_dtype(DType dtype) {
  if (dtype == DType::kF32) return TorchDType{aoti_torch_dtype_float32()};
  return TorchDType{dtype == DType::kBF16 ? aoti_torch_dtype_bfloat16() : aoti_torch_dtype_float16()};
}

inline std::optional<DType> kernel_dtype(TorchDType dtype) {
  for (const DType candidate : {DType::kBF16, DType::kF16, DType::kF32}) {
    if (dtype == torch_dtype(candidate)) return candidate;
  }
  return std::nullopt;
}

inline int64_t element_bytes(TorchDType dtype) {
  return static_cast<int64_t>(aoti_torch_dtype_element_size(static_cast<int32_t>(dtype)));
}

struct Location {
  int32_t type, index;

  explicit Location(const Tensor& tensor) : index(tensor.get_device_index()) {
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(tensor.get(), &type));
  }

  bool is_cpu() const { return type == aoti_torch_device_type_cpu(); }
  bool is_cuda() const { return type == aoti_torch_device_type_cuda(); }  // ROCm devices too.
  bool operator==(const Location& other) const {
    return type == other.type && (is_cpu() || index == other.index);
  }
};

// A strided tensor, under the name that the caller knows it by.
struct Argument {
  const char* name;
  Tensor tensor;
  Sizes sizes, strides;
  TorchDType dtype;

  Argument(const char* argument_name, Tensor value)
      : name(argument_name), tensor(std::move(value)), sizes(tensor.sizes()), strides(tensor.strides()) {
    int32_t code;
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor.get(), &code));
    dtype = TorchDType{code};
  }

  int dims() const { return static_cast<int>(sizes.size()); }
  int64_t size(int dim) const { return sizes[dim < 0 ? dim + dims() : dim]; }
  bool empty() const { return tensor.numel() == 0; }
  const void* data() const { return tensor.const_data_ptr(); }

  // The shape with its last `count` dimensions replaced by `tail`.
  Shape shape_with(int count, std::initializer_list<int64_t> tail) const {
    Shape shape;
    shape.reserve(sizes.size() + tail.size());
    shape.assign(sizes.begin(), sizes.end() - count);
    shape.insert(shape.end(), tail);
    return shape;
  }
};

// In an expected shape, a dimension that may have any size.
inline constexpr int64_t kAnySize = -1;

inline std::string text_of(const char* text) { return text; }
inline std::string text_of(const std::string& text) { return text; }

template <class Integer, std::enable_if_t<std::is_integral_v<Integer>, int> = 0>
std::string text_of(Integer value) {
  return std::to_string(value);
}

inline std::string text_of(double value) {
  char text[32];
  std::snprintf(text, sizeof text, "%g", value);
  return text;
}

inline std::string text_of(Sizes sizes) {
  std::string text;
  for (const int64_t size : sizes)
    text += (text.empty() ? "" : ", ") + (size == kAnySize ? "*" : text_of(size));
  return "[" + text + "]";
}

inline std::string text_of(TorchDType dtype) {
  const std::pair<int32_t, const char*> names[] = {
      {aoti_torch_dtype_bfloat16(), "bfloat16"},
      {aoti_torch_dtype_float16(), "float16"},
      {aoti_torch_dtype_float32(), "float32"},
      {aoti_torch_dtype_float64(), "float64"},
      {aoti_torch_dtype_bool(), "bool"},
      {aoti_torch_dtype_uint8(), "uint8"},
      {aoti_torch_dtype_int8(), "int8"},
      {aoti_torch_dtype_int16(), "int16"},
      {aoti_torch_dtype_int32(), "int32"},
      {aoti_torch_dtype_int64(), "int64"},
      {aoti_torch_dtype_complex64(), "complex64"},
      {aoti_torch_dtype_complex128(), "complex128"},
      {aoti_torch_dtype_float8_e4m3fn(), "float8_e4m3fn"},
      {aoti_torch_dtype_float8_e4m3fnuz(), "float8_e4m3fnuz"},
      {aoti_torch_dtype_float8_e5m2(), "float8_e5m2"},
      {aoti_torch_dtype_float8_e5m2fnuz(), "float8_e5m2fnuz"},
  };
  for (const auto& [code, name] : names) {
    if (TorchDType{code} == dtype) return name;
  }
  return "another " + text_of(element_bytes(dtype)) + "-byte dtype";
}

inline std::string text_of(Location location) {
  if (location.is_cpu()) return "cpu";
  return location.is_cuda() ? "cuda:" + text_of(location.index) : "neither the CPU nor a CUDA or ROCm GPU";
}

inline std::string text_of(const Argument& argument) {
  return std::string(argument.name) + " (" + text_of(argument.dtype) + " " + text_of(argument.sizes) + ")";
}

}  // namespace lanewise::binding
#pragma GCC visibility pop
