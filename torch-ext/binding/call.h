// One call of one op: its checks, its device, its memory and its launch.
#pragma once

#include <torch/csrc/inductor/aoti_torch/generated/c_shim_aten.h>
#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/library.h>

#include <cmath>
#include <limits>
#include <stdexcept>

#include "arch/context.h"
#include "binding/argument.h"

#pragma GCC visibility push(hidden)  // As torch's stable types are.
namespace lanewise::binding {

struct Op {
  std::string schema;
  void (*kernel)(StableIValue* stack, uint64_t inputs, uint64_t outputs);  // From TORCH_BOX.
};

// Adds ops to this build's namespace. Each has one kernel for all devices, and Call picks the backend.
struct Registration {
  Registration(std::initializer_list<Op> ops);
};

// These follow LANEWISE_CPU_ISA and LANEWISE_GPU_PATH, and throw if one names a path that is not available.
cpu::Context cpu_context(const char* op, Scratch& scratch);
gpu::Context gpu_context(const char* op, int device_index, Scratch& scratch);

// Whether a tensor at `location` goes to the GPU kernels.
bool runs_on_gpu(Location location);

// The devices that this build runs on, in words.
extern const char* const kDevices;

class Call final : public Scratch {
 public:
  // The call runs on the device of `first`.
  Call(const char* op, const char* first_name, const Tensor& first)
      : op_(op), first_name_(first_name), first_(first), location_(first), on_gpu_(runs_on_gpu(location_)) {
    check(on_gpu_ || location_.is_cpu(), first_name, " is on ", location_, ", but this build runs on ",
          kDevices);
    if (on_gpu_) guard_.emplace(location_.index);
  }

  bool on_gpu() const { return on_gpu_; }

  // Checks. The parts of a message become text only if the check fails.

  template <class... Parts>
  void check(bool ok, const Parts&... parts) const {
    if (!ok) fail(parts...);
  }

  template <class... Parts>
  [[noreturn]] __attribute__((cold, noinline)) void fail(const Parts&... parts) const {
    std::string message = std::string(op_) + ": ";
    ((message += text_of(parts)), ...);
    throw std::runtime_error(message);
  }

  Argument argument(const char* name, const Tensor& tensor) const {
    check(tensor.defined(), name, " is None, but must be a tensor");
    const Location location(tensor);
    check(location == location_, name, " is on ", location, ", but must be with ", first_name_, " on ",
          location_);
    int32_t layout;
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_layout(tensor.get(), &layout));
    check(layout == aoti_torch_layout_strided(), name, " is sparse, but must be a strided tensor");
    return Argument(name, tensor);
  }

  void check_shape(const Argument& argument, Sizes expected, const char* meaning) const {
    bool ok = argument.sizes.size() == expected.size();
    for (size_t i = 0; ok && i < expected.size(); ++i) {
      ok = expected[i] == kAnySize || expected[i] == argument.sizes[i];
    }
    check(ok, argument, " must have shape ", meaning, " = ", expected);
  }

  void check_dtype(const Argument& argument, TorchDType expected) const {
    check(argument.dtype == expected, argument, " must be ", expected);
  }

  void check_same_dtype(const Argument& argument, const Argument& model) const {
    check(argument.dtype == model.dtype, argument, " must be ", model.dtype, ", as ", model.name, " is");
  }

  DType float_dtype(const Argument& argument) const {
    const std::optional<DType> dtype = kernel_dtype(argument.dtype);
    check(dtype.has_value(), argument, " must be bfloat16, float16 or float32");
    return *dtype;
  }

  DType activation_dtype(const Argument& argument) const {
    if (!on_gpu_) return float_dtype(argument);
    const DType dtype = kernel_dtype(argument.dtype).value_or(DType::kF32);
    check(dtype != DType::kF32, argument, " must be bfloat16 or float16 on a GPU");
    return dtype;
  }

  // Checks a count that follows from `argument` against its limit, and narrows it to an int.
  int bounded(const Argument& argument, int64_t count, const char* what, int64_t limit) const {
    check(count <= limit, argument, " gives ", count, " ", what, ", but the limit is ", limit);
    return static_cast<int>(count);
  }

  int head_size(const Argument& q, int limit) const {
    const int64_t size = q.size(-1);
    check(size > 0 && size % 8 == 0 && size <= limit, q,
          " must have a head size that is a multiple of 8, from 8 to ", limit);
    return static_cast<int>(size);
  }

  float finite(const char* name, double value) const {
    check(std::fabs(value) <= std::numeric_limits<float>::max(), name, " is ", value,
          ", but must be finite in float32");
    return static_cast<float>(value);
  }

  // Memory, on the call's device.

  // Contiguous and uninitialized, unless torch is set to fill new memory.
  Tensor empty(Sizes sizes, TorchDType dtype) const {
    int32_t code = static_cast<int32_t>(dtype);
    AtenTensorHandle handle;
    const AOTITorchError error =
        location_.is_cuda()
            ? empty_on_gpu(sizes, code, handle)
            : aoti_torch_aten_new_empty(first_.get(), sizes.data(), static_cast<int64_t>(sizes.size()), &code,
                                        nullptr, nullptr, 0, nullptr, &handle);
    // The stable ABI drops torch's own message. Batch-size finders search errors for these exact words.
    check(error == AOTI_TORCH_SUCCESS, location_.is_cpu() ? "CPU" : "CUDA",
          " out of memory. Could not allocate ", dtype, " ", sizes, " on ", location_);
    return Tensor(handle);
  }

  // Holds a temporary until the call ends. After that, stream order protects it on a GPU.
  Tensor keep(Tensor tensor) { return kept_.emplace_back(std::move(tensor)); }

  // Launching.

  // Runs op(context) on the call's device, where `op` takes either kind of context.
  template <class Function>
  void launch(Function op) {
#ifndef CPU_KERNEL  // Only kernel-builder defines it. tools/plan.py shares one binding among the variants.
    if (on_gpu_) return finish(op(gpu_context(op_, location_.index, *this)));
#endif
    launch_on_cpu(op);
  }

  template <class Function>
  void launch_on_cpu(Function op) {
    try {
      finish(op(cpu_context(op_, *this)));
    } catch (const std::bad_alloc&) {
      fail("CPU out of memory. Could not allocate the plan of its work");
    }
  }

 private:
  void finish(Status status) const { check(status.ok(), status.error); }

  // Saves one dispatch over new_empty. The CPU does not use it, since it ignores torch's setting to fill
  // uninitialized memory.
  AOTITorchError empty_on_gpu(Sizes sizes, int32_t dtype, AtenTensorHandle& handle) const {
    Shape strides(sizes.size(), 1);
    for (size_t dim = sizes.size(); dim-- > 1;)
      strides[dim - 1] = strides[dim] * greater<int64_t>(sizes[dim], 1);
    return aoti_torch_empty_strided(static_cast<int64_t>(sizes.size()), sizes.data(), strides.data(), dtype,
                                    location_.type, location_.index, &handle);
  }

  // An allocation costs half as much host time as a launch, so on a GPU small requests share one buffer.
  void* allocate_bytes(int64_t bytes) override {
    constexpr int64_t kSharedBytes = 512 * 1024, kAlignment = 256;
    const auto fresh = [&](int64_t size) { return keep(empty({size}, torch_uint8())).mutable_data_ptr(); };
    bytes = greater<int64_t>(bytes, 1);
    if (!location_.is_cuda() || bytes > kSharedBytes - shared_used_) return fresh(bytes);
    if (!shared_) shared_ = static_cast<uint8_t*>(fresh(kSharedBytes));
    return shared_ + std::exchange(shared_used_, shared_used_ + round_up(bytes, kAlignment));
  }

  const char* op_;
  const char* first_name_;
  Tensor first_;
  Location location_;
  bool on_gpu_;
  std::optional<torch::stable::accelerator::DeviceGuard> guard_;
  std::vector<Tensor> kept_;
  uint8_t* shared_ = nullptr;
  int64_t shared_used_ = 0;
};

template <class T = void>
T* output_data(const Tensor& tensor) {
  return static_cast<T*>(tensor.mutable_data_ptr());
}

inline Tensor zeroed(Tensor tensor) {
  TORCH_ERROR_CODE_CHECK(aoti_torch_zero_(tensor.get()));
  return tensor;
}

// Broadcasts and converts, as Tensor.copy_ does.
inline void copy_into(const Tensor& destination, const Tensor& source) {
  TORCH_ERROR_CODE_CHECK(aoti_torch_copy_(destination.get(), source.get(), 0));
}

}  // namespace lanewise::binding
#pragma GCC visibility pop
