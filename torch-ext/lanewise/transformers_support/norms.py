"""transformers' RMS norms as one kernel. Whatever the kernel does not cover is left to the module."""

from __future__ import annotations

import inspect
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ..functional.tokenwise import rms_norm, suit_kernels
from .probing import agree, probe_values


class _Form(NamedTuple):
    epsilon_name: str
    weight_offset: float  # Gemma 3 scales by 1 + weight.
    has_weight: bool = True


_forms: WeakKeyDictionary[nn.Module, _Form | None] = WeakKeyDictionary()


def run_norm(norm: Any, x: Tensor) -> Tensor:
    # A compiler does better, since it fuses the norm with its neighbours.
    if not torch.compiler.is_compiling() and (form := form_of_norm(norm)):
        weight = norm.weight if form.has_weight else None
        if _fit(x, weight):
            return rms_norm(x, weight, getattr(norm, form.epsilon_name), form.weight_offset)
    return type(norm).forward(norm, x)


def _fit(x: Tensor, weight: Tensor | None) -> bool:
    if weight is None:
        return suit_kernels(x) and x.dim() > 0 and x.shape[-1] % 8 == 0
    return suit_kernels(x, weight) and x.shape[-1:] == weight.shape


def form_of_norm(norm: nn.Module) -> _Form | None:
    try:
        return _forms[norm]
    except KeyError:
        return _forms.setdefault(norm, _probe(norm))


def _probe(norm: Any) -> _Form | None:
    """Classes with the same attributes compute different things, so test the module's own forward."""
    names = [name for name in ("variance_epsilon", "eps") if isinstance(getattr(norm, name, None), float)]
    if not names or list(norm.children()) or len(inspect.signature(type(norm).forward).parameters) != 2:
        return None
    epsilon = getattr(norm, names[0])
    if not norm.state_dict():  # It takes any width, so one might hide that it normalizes groups of channels.
        is_plain = all(_computes(norm, epsilon, width, None) for width in (8, 1032))
        return _Form(names[0], 0.0, has_weight=False) if is_plain else None
    if list(norm.state_dict()) != ["weight"] or norm.weight.dim() != 1 or len(norm.weight) % 8:
        return None
    offsets = (offset for offset in (0.0, 1.0) if _computes(norm, epsilon, len(norm.weight), offset))
    return next((_Form(names[0], offset) for offset in offsets), None)


def _computes(norm: Any, epsilon: float, width: int, offset: float | None) -> bool:
    """Whether it scales by its weight plus `offset`, or, if that is None, does not scale."""
    shell = object.__new__(type(norm))  # FSDP's classes cannot be copied.
    weight, *rows = probe_values(4, width)
    vars(shell).update(vars(norm), _parameters=norm._parameters if offset is None else {"weight": weight})
    x = torch.stack([row * size for row, size in zip(rows, (epsilon**0.5, 1, 1e5))])[None]
    normalized = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + epsilon)
    return agree(
        type(norm).forward, (shell, x), normalized if offset is None else normalized * (weight + offset)
    )
