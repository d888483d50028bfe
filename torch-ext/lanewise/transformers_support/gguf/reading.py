"""Copies tensors from a GGUF file to their device, a slab at a time.

They are read and not mapped, because mapped pages would stay resident beside the weights made from them.
"""

from __future__ import annotations

import math
import os
from concurrent.futures import Executor
from typing import Callable, Union

import gguf
import torch
from torch import Tensor

from ...functional.checkpoint_formats import from_nvfp4
from ...functional.formats import FORMATS
from ...functional.quantized import QuantizedWeight, dequantize, from_gguf, quantize
from .file import Stored, truncation

Weight = Union[Tensor, QuantizedWeight]

_Type = gguf.GGMLQuantizationType
FLOAT_TYPES = {_Type.F32: torch.float32, _Type.F16: torch.float16, _Type.BF16: torch.bfloat16}
_SLAB_WEIGHTS = 2**21
_GPU_SLAB_WEIGHTS = 2**23  # Of those that it only repacks, where launches would cost more than the bytes.


def format_of(stored: Stored) -> str | None:
    """None for floats, and for a type that has no kernel."""
    name = stored.type.name.lower()
    return name if name in FORMATS else None


def rearranged(weight: Weight, change: Callable[[Tensor], Tensor]) -> Weight:
    """`change` may act on any dimension but K."""
    return weight.map(change) if isinstance(weight, QuantizedWeight) else change(weight)


def empty_packed(shape: tuple[int, ...], format: str, device: torch.device) -> QuantizedWeight:
    widths = FORMATS[format].row_bytes(shape[-1])
    codes, scales = (torch.empty(*shape[:-1], width, dtype=torch.uint8, device=device) for width in widths)
    return QuantizedWeight(codes, scales, format)


def fill(target: Weight, stored: Stored, threads: Executor) -> None:
    """`target` has the tensor's first dimension and its elements in order, in any format or dtype."""
    format = target.format if isinstance(target, QuantizedWeight) else None
    is_copy = format == format_of(stored) if format else stored.type in FLOAT_TYPES
    device, count = _tensors(target)[0].device, stored.shape[0]
    weights = _GPU_SLAB_WEIGHTS if is_copy and device.type == "cuda" else _SLAB_WEIGHTS
    step = max(1, weights // math.prod(stored.shape[1:]))

    def read(slab: Stored) -> Weight:
        if not format:
            return read_dense(slab, device)
        return _read_packed(slab, device) if is_copy else quantize(read_dense(slab, device), format)

    def copy_slab(start: int) -> None:
        slab = read(stored.narrow(start, min(step, count - start)))
        for output, values in zip(_tensors(target), _tensors(slab)):
            window = output[start : start + step]
            window.copy_(values.reshape(window.shape))

    if device.type != "meta":
        list(threads.map(copy_slab, range(0, count, step)))


def read_dense(stored: Stored, device: torch.device) -> Tensor:
    """In the file's dtype if it holds floats, and otherwise in f32."""
    if stored.type in FLOAT_TYPES:
        return _read_bytes(stored, device).view(FLOAT_TYPES[stored.type])
    if format_of(stored):
        return dequantize(_read_packed(stored, device), torch.float32)
    try:
        values = gguf.dequantize(_read_bytes(stored, torch.device("cpu")).numpy(), stored.type)
    except NotImplementedError:
        raise stored.error(f"is {stored.type.name}, which the gguf package cannot expand") from None
    return torch.from_numpy(values).to(device)


def _tensors(weight: Weight) -> tuple[Tensor, ...]:
    return (weight.codes, weight.scales) if isinstance(weight, QuantizedWeight) else (weight,)


def _read_packed(stored: Stored, device: torch.device) -> QuantizedWeight:
    raw = _read_bytes(stored, device)
    if format_of(stored) != "nvfp4":
        return from_gguf(raw, stored.type)
    # Four scales, then four runs of 16 weights, in which byte j holds weights j and j + 8.
    scales, runs = raw.unflatten(-1, (-1, 36)).split((4, 32), -1)
    even, odd = runs.unflatten(-1, (4, 4, 2)).unbind(-1)
    codes = torch.cat((even & 15 | odd << 4, even >> 4 | odd & 240), -1).flatten(-3)
    factors = torch.tensor(stored.factors, dtype=torch.float32, device=device).view(
        -1, *[1] * (raw.dim() - 1)
    )
    return from_nvfp4(codes, scales.flatten(-2).view(torch.float8_e4m3fn), factors)


def _read_bytes(stored: Stored, device: torch.device) -> Tensor:
    is_gpu = device.type == "cuda"
    raw = torch.empty(stored.nbytes, dtype=torch.uint8, device="cpu", pin_memory=is_gpu)
    with stored.path.open("rb") as stream:
        stream.seek(stored.offset)
        if stream.readinto(raw.numpy().data) != stored.nbytes:
            raise truncation(stored.path)
        # A GPU that shares the host's memory may fail to allocate what the page cache holds.
        if is_gpu and torch.cuda.get_device_properties(device).is_integrated:
            os.posix_fadvise(stream.fileno(), stored.offset, stored.nbytes, os.POSIX_FADV_DONTNEED)
    return raw.to(device).view(*stored.shape[:-1], -1)
