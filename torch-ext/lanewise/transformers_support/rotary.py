"""transformers' `apply_rotary_pos_emb` as one kernel. Whatever that does not cover is left to the function.

`kernels` wraps the function in a module class, and gives each attention layer an instance of its own.
"""

from __future__ import annotations

import functools
import inspect
from typing import Any

import torch
from torch import Tensor

from ..functional.tokenwise import rotary, suit_kernels
from .probing import agree, probe_values

_PARAMETERS = ["self", "q", "k", "cos", "sin", "unsqueeze_dim"]
# Passed as `self` to the class's forward, which given a patched wrapper could call `run_rotary` again.
# That forward takes `id(self)`, which torch 2.11 can trace for a module but not for None.
_NO_WRAPPER = torch.nn.Module()


def run_rotary(
    wrapper: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1
) -> tuple[Tensor, Tensor]:
    if (
        not torch.compiler.is_compiling()
        and unsqueeze_dim == 1
        and suit_kernels(q, k, cos, sin)
        and _fit(q, k, cos, sin, channels_for_each_angle(wrapper.__class__))
    ):
        return rotary(q, k, cos, sin)
    return type(wrapper).forward(_NO_WRAPPER, q, k, cos, sin, unsqueeze_dim)


def _fit(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, channels: int | None) -> bool:
    """q and k must already have the strides of the kernel's outputs, since the model may `view` those."""
    if not channels or q.dim() != 4 or k.dim() != 4:
        return False
    (batch, _, tokens, size), angles = q.shape, cos.shape
    return (
        size % 16 == 0
        and k.shape == (batch, k.shape[1], tokens, size)
        and angles in ((batch, tokens, size // channels), (1, tokens, size // channels))
        and angles == sin.shape
        and q.stride(1) == size == k.stride(1)
    )


def turned(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """What the kernel computes, for a probe."""
    low, high = heads.chunk(2, -1)
    return heads * cos + torch.cat([-high, low], -1) * sin


@functools.cache
def channels_for_each_angle(wrapper_class: Any) -> int | None:
    """1 as in Llama, or 2 as in gpt-oss. None if the function does not rotate the halves of a head."""
    if list(inspect.signature(wrapper_class.forward).parameters) != _PARAMETERS:
        return None
    values = probe_values(8, 2, 3, 32)
    q, k = values[:4].transpose(0, 1), values[4:6].transpose(0, 1)
    for channels in (1, 2):
        angles = values[6:, ..., : 32 // channels]
        cos, sin = angles.repeat(1, 1, 1, channels)[:, :, None]
        expected = tuple(turned(x, cos, sin) for x in (q, k))
        if agree(wrapper_class.forward, (_NO_WRAPPER, q, k, *angles), expected):
            return channels
    return None
