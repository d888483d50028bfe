"""Eight-bit attention, against torch's backends in bf16 on the same values."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import ModuleType

import torch
from torch import Tensor

from ..workload import Contender, Row, Workload
from .attention import GPU_SHAPES, Shape, against_sdpa, rotating
from .portable import forced

_SCALE = 2.0**-6  # Unit-variance values then use e4m3's range, and bf16 holds them exactly.
_TOLERANCE = 0.15  # e4m3 rounds each weight and each value by up to a sixteenth.


def _codes(shape: Shape, device: torch.device) -> tuple[list[Tensor], list[Tensor]]:
    """q, k and v in e4m3, and what they stand for."""
    codes = [(tensor / _SCALE).clamp(-448, 448).to(torch.float8_e4m3fn) for tensor in shape.random(device)]
    return codes, [code.bfloat16() * _SCALE for code in codes]


def _beside_bf16(workload: Workload, attend: Callable[..., Tensor], qkv: list[Tensor]) -> Workload:
    ours = Contender("Lanewise bf16, portable", partial(rotating, forced(attend), *qkv))
    return replace(workload, peers=[ours, *workload.peers], read_bytes=workload.read_bytes // 2)


def _fp8(shape: Shape, lanewise: ModuleType, device: torch.device) -> Workload:
    codes, qkv = _codes(shape, device)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return lanewise.fp8_attention(q, k, v, _SCALE, _SCALE, _SCALE, causal=shape.causal)

    workload = against_sdpa(shape, qkv, partial(rotating, attend, *codes))
    workload.ours.tolerance = _TOLERANCE
    return _beside_bf16(workload, partial(lanewise.flash_attn_func, causal=shape.causal), qkv)


def _fp8_cache(shape: Shape, lanewise: ModuleType, device: torch.device) -> Workload:
    codes, qkv = _codes(shape, device)
    lengths = torch.full([shape.batch], shape.keys, dtype=torch.int32, device=device)
    descale = torch.full([shape.batch, shape.kv_heads], _SCALE, device=device)
    attend = partial(lanewise.flash_attn_with_kvcache, cache_seqlens=lengths)
    scaled = partial(attend, k_descale=descale, v_descale=descale)
    return _beside_bf16(against_sdpa(shape, qkv, partial(rotating, scaled, qkv[0], *codes[1:])), attend, qkv)


def _int8(shape: Shape, fp8_v: bool, lanewise: ModuleType, device: torch.device) -> Workload:
    qkv = shape.random(device)
    attend = partial(lanewise.int8_attention, causal=shape.causal, fp8_v=fp8_v)
    workload = against_sdpa(shape, qkv, partial(rotating, attend, *qkv))
    workload.ours.tolerance = _TOLERANCE
    return workload


def rows(device: torch.device) -> list[Row]:
    builders = {
        "fp8-cross": partial(_fp8, GPU_SHAPES["cross"]),
        "fp8-decode-32k": partial(_fp8_cache, GPU_SHAPES["decode-32k"]),
        "int8-16k": partial(_int8, GPU_SHAPES["prefill-16k"], False),
        "int8-fp8v-16k": partial(_int8, GPU_SHAPES["prefill-16k"], True),
    }
    return [Row(f"eight-bit/{name}", build) for name, build in builders.items() if device.type == "cuda"]
