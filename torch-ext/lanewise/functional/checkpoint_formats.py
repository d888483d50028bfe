"""Builds packed weights from the tensors that checkpoints store, without loss."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from .formats import UNIT
from .quantized import QuantizedWeight

_INT4_SCALES = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float32: "f32"}
_LARGEST_GROUP = 256


def from_nvfp4(codes: Tensor, scales: Tensor, factor: Tensor) -> QuantizedWeight:
    """From codes [..., N, K/2], e4m3 scales [..., N, K/16] and a factor that broadcasts to [..., N, 1]."""
    codes, scales = codes.view(torch.uint8), scales.view(torch.uint8)
    if codes.shape[-1] % 16 or codes.shape != (*scales.shape[:-1], 8 * scales.shape[-1]):
        raise RuntimeError(
            f"NVFP4 codes {list(codes.shape)} and scales {list(scales.shape)} must be [..., N, K/2] and "
            f"[..., N, K/16], where {UNIT} divides K"
        )
    # The kernels do not look for a NaN scale, so its row's factor carries it.
    has_nan = (scales & 0x7F == 0x7F).any(-1, keepdim=True)
    factors = torch.where(has_nan, torch.nan, factor.to(scales.device, torch.float32))
    return QuantizedWeight(codes, _planes(factors, scales), "nvfp4")


def from_int4(codes: Tensor, scales: Tensor, zero_points: Tensor | None = None) -> QuantizedWeight:
    """(codes - zero_points) * scales, from uint8 codes [..., N, K] below 16, and [..., N, groups] of each.

    Without zero points, 8 stands for zero.
    """
    k, groups = codes.shape[-1], scales.shape[-1]
    if scales.dtype not in _INT4_SCALES or k % (groups * UNIT) or codes.shape[:-1] != scales.shape[:-1]:
        raise RuntimeError(
            f"int4 codes {list(codes.shape)} need float scales for equal groups that {UNIT} divides, not "
            f"{scales.dtype} {list(scales.shape)}"
        )
    if zero_points is None:
        zero_points = torch.full_like(scales, 8, dtype=torch.uint8)
    # A scale is repeated until its group has a size that the kernels know.
    size = _LARGEST_GROUP if groups == 1 else math.gcd(k // groups, _LARGEST_GROUP)
    source = torch.arange(0, k, size, device=scales.device) // (k // groups)
    scales, zero_points = scales[..., source], F.pad(zero_points[..., source], (0, -len(source) % 8))
    zeros = zero_points[..., 0::2] | zero_points[..., 1::2] << 4
    name = f"int4_{_INT4_SCALES[scales.dtype]}_g{size}"
    planes = _planes(scales, zeros) if scales.dtype == torch.float32 else _planes(zeros, scales)
    first, second = codes.unflatten(-1, (-1, 2, UNIT // 2)).unbind(-2)
    return QuantizedWeight((first | second << 4).flatten(-2), planes, name)


def _planes(words: Tensor, halves: Tensor) -> Tensor:
    rows = torch.cat([_bytes(words), _bytes(halves)], -1)
    return F.pad(rows, (0, -rows.shape[-1] % 4))


def _bytes(rows: Tensor) -> Tensor:
    return rows.flatten().view(torch.uint8).view(*rows.shape[:-1], rows.shape[-1] * rows.element_size())
