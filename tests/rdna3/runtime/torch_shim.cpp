// The emulated library is linked with --wrap for each of these calls into torch. They tell the card which
// tensors belong to the op that is running, and stand in for the stream and the device guard.
#include <torch/csrc/inductor/aoti_torch/generated/c_shim_aten.h>
#include <torch/csrc/stable/c/shim.h>

#include "card.h"

using rdna3::Card;

namespace {

rdna3::Region region_of(AtenTensorHandle tensor, bool writable) {
  const void* data = nullptr;
  int64_t dims = 0, *sizes = nullptr, *strides = nullptr;
  int32_t dtype = 0;
  torch_get_const_data_ptr(tensor, &data);
  aoti_torch_get_dim(tensor, &dims);
  aoti_torch_get_sizes(tensor, &sizes);
  aoti_torch_get_strides(tensor, &strides);
  aoti_torch_get_dtype(tensor, &dtype);
  return {data,
          {sizes, size_t(dims)},
          {strides, size_t(dims)},
          int64_t(aoti_torch_dtype_element_size(dtype)),
          writable};
}

AOTITorchError allow_if_found(AOTITorchError error, AtenTensorHandle tensor, bool writable) {
  if (error == AOTI_TORCH_SUCCESS) Card::get()->allow(tensor, region_of(tensor, writable));
  return error;
}

}  // namespace

RDNA3_EXPORT AOTITorchError __wrap_torch_get_const_data_ptr(AtenTensorHandle tensor, const void** data) {
  return allow_if_found(torch_get_const_data_ptr(tensor, data), tensor, false);
}

RDNA3_EXPORT AOTITorchError __wrap_torch_get_mutable_data_ptr(AtenTensorHandle tensor, void** data) {
  return allow_if_found(torch_get_mutable_data_ptr(tensor, data), tensor, true);
}

RDNA3_EXPORT AOTITorchError __wrap_aoti_torch_delete_tensor_object(AtenTensorHandle tensor) {
  Card::get()->forget(tensor);
  return aoti_torch_delete_tensor_object(tensor);
}

RDNA3_EXPORT AOTITorchError __wrap_aoti_torch_aten_new_empty(AtenTensorHandle like, const int64_t* sizes,
                                                             int64_t dims, int32_t* dtype, int32_t* layout,
                                                             int32_t* device, int32_t device_index,
                                                             int32_t* pinned, AtenTensorHandle* result) {
  const AOTITorchError error =
      aoti_torch_aten_new_empty(like, sizes, dims, dtype, layout, device, device_index, pinned, result);
  if (error != AOTI_TORCH_SUCCESS) return error;
  const rdna3::Region fresh = region_of(*result, true);
  rdna3::poison({reinterpret_cast<uint8_t*>(fresh.base), fresh.extent});
  return error;
}

// The binding caches what it learns of a device by its index, so each processor count is a device of its own.
RDNA3_EXPORT AOTITorchError __wrap_aoti_torch_get_device_index(AtenTensorHandle, int32_t* index) {
  *index = Card::get()->settings.processors;
  return AOTI_TORCH_SUCCESS;
}

RDNA3_EXPORT AOTITorchError __wrap_aoti_torch_get_current_cuda_stream(int32_t, void** stream) {
  *stream = Card::get()->current_stream();
  return AOTI_TORCH_SUCCESS;
}

RDNA3_EXPORT AOTITorchError __wrap_aoti_torch_create_device_guard(int32_t, DeviceGuardHandle* guard) {
  ++Card::get()->device_guards;
  *guard = static_cast<DeviceGuardHandle>(Card::get()->current_stream());  // Anything but null.
  return AOTI_TORCH_SUCCESS;
}

RDNA3_EXPORT AOTITorchError __wrap_aoti_torch_delete_device_guard(DeviceGuardHandle) {
  --Card::get()->device_guards;
  return AOTI_TORCH_SUCCESS;
}
