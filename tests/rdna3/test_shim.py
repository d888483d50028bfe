"""What the card learns from the binding's calls into torch."""

import ctypes
from ctypes import byref, c_int64, c_void_p

import pytest
import torch

from tests.rdna3 import emulator, probes

pytestmark = pytest.mark.emulated

READ, WRITE = "global_load_u8 v1, v0, s[0:1]", "global_store_b8 v0, v0, s[0:1]"


def shim(name, *arguments):
    assert getattr(emulator.runtime(), f"__wrap_{name}")(*arguments) == 0


def handle_of(tensor):
    pointer_in = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, c_void_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    return c_void_p(pointer_in(torch._C._aoti.unsafe_alloc_void_ptr_from_tensor(tensor), None))


def run(body, address):
    with emulator.card("gfx1100"):
        probes.launch(probes.assemble("gfx1100", {"probe": body}), "probe", address.value)


def test_tensor_is_accessible_as_it_was_asked_for_until_its_handle_is_dropped():
    tensor, address = torch.zeros(32, dtype=torch.uint8), c_void_p()
    handle = handle_of(tensor)
    shim("torch_get_const_data_ptr", handle, byref(address))
    run(READ, address)
    with pytest.raises(emulator.Fault, match="read-only"):
        run(WRITE, address)

    shim("torch_get_mutable_data_ptr", handle, byref(address))
    run(WRITE, address)
    assert tensor.tolist() == list(range(32))

    shim("aoti_torch_delete_tensor_object", handle)
    with pytest.raises(emulator.Fault, match="outside the call's tensors"):
        run(READ, address)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_outputs_and_scratch_start_as_nan(dtype):
    like, fresh, address = handle_of(torch.zeros(1, dtype=dtype)), c_void_p(), c_void_p()
    shim(
        "aoti_torch_aten_new_empty",
        like,
        byref(c_int64(99)),
        c_int64(1),
        None,
        None,
        None,
        0,
        None,
        byref(fresh),
    )
    shim("torch_get_const_data_ptr", fresh, byref(address))
    contents = bytearray(ctypes.string_at(address, 99 * dtype.itemsize))
    for handle in (like, fresh):
        shim("aoti_torch_delete_tensor_object", handle)
    assert torch.frombuffer(contents, dtype=dtype).isnan().all()
