"""Eight-bit attention, against torch's backends in bf16 on the same values."""

from __future__ import annotations

from functools import partial
from types import ModuleType

import torch
from torch import Tensor

from ..workload import Row, Workload
from .attention import GPU_SHAPES, Shape, against_sdpa, rotating

_TOLERANCE = 0.15  # e4m3 rounds each weight and each value by up to a sixteenth.


def _fp8(shape: Shape, lanewise: ModuleType, device: torch.device) -> Workload:
    scale = 2.0**-6  # Unit-variance values then use e4m3's range, and bf16 holds them exactly.
    codes = [(tensor / scale).clamp(-448, 448).to(torch.float8_e4m3fn) for tensor in shape.random(device)]

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return lanewise.fp8_attention(q, k, v, scale, scale, scale, causal=shape.causal)

    workload = against_sdpa(
        shape, [code.bfloat16() * scale for code in codes], partial(rotating, attend, *codes)
    )
    workload.ours.tolerance = _TOLERANCE
    workload.read_bytes //= 2
    return workload


def _int8(shape: Shape, fp8_v: bool, lanewise: ModuleType, device: torch.device) -> Workload:
    qkv = shape.random(device)
    attend = partial(lanewise.int8_attention, causal=shape.causal, fp8_v=fp8_v)
    workload = against_sdpa(shape, qkv, partial(rotating, attend, *qkv))
    workload.ours.tolerance = _TOLERANCE
    return workload


def rows(device: torch.device) -> list[Row]:
    builders = {
        "fp8-cross": partial(_fp8, GPU_SHAPES["cross"]),
        "int8-16k": partial(_int8, GPU_SHAPES["prefill-16k"], False),
        "int8-fp8v-16k": partial(_int8, GPU_SHAPES["prefill-16k"], True),
    }
    return [Row(f"eight-bit/{name}", build) for name, build in builders.items() if device.type == "cuda"]
