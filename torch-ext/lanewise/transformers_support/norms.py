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
    weight_offset: float  # Gemma scales by 1 + weight.


_forms: WeakKeyDictionary[nn.Module, _Form | None] = WeakKeyDictionary()


def run_norm(norm: Any, x: Tensor) -> Tensor:
    # A compiler does better, since it fuses the norm with its neighbours.
    if not torch.compiler.is_compiling() and (form := form_of_norm(norm)):
        weight = norm.weight
        if suit_kernels(x, weight) and x.shape[-1:] == weight.shape:
            return rms_norm(x, weight, getattr(norm, form.epsilon_name), form.weight_offset)
    return type(norm).forward(norm, x)


def form_of_norm(norm: nn.Module) -> _Form | None:
    try:
        return _forms[norm]
    except KeyError:
        return _forms.setdefault(norm, _probe(norm))


def _probe(norm: Any) -> _Form | None:
    """Classes with the same attributes compute different things, so test the module's own forward."""
    names = [name for name in ("variance_epsilon", "eps") if isinstance(getattr(norm, name, None), float)]
    if (
        not names
        or list(norm.state_dict()) != ["weight"]
        or list(norm.children())
        or norm.weight.dim() != 1
        or len(norm.weight) % 8
        or len(inspect.signature(type(norm).forward).parameters) != 2
    ):
        return None
    epsilon, shell = getattr(norm, names[0]), object.__new__(type(norm))  # FSDP's classes cannot be copied.
    weight, *rows = probe_values(4, len(norm.weight))
    vars(shell).update(vars(norm), _parameters={"weight": weight})
    x = torch.stack([row * size for row, size in zip(rows, (epsilon**0.5, 1, 1e5))])[None]
    normalized = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + epsilon)
    for offset in (0.0, 1.0):
        if agree(type(norm).forward, (shell, x), normalized * (weight + offset)):
            return _Form(names[0], offset)
    return None
