"""Reads a module's tensors in the calls that a prefill repeats for each layer, and waits for."""

from __future__ import annotations

from typing import Any

from torch import nn


def attribute(module: nn.Module, name: str) -> Any:
    """`getattr` with None as the default. nn.Module is slow to find a parameter, and slower to find none."""
    parameters = module._parameters
    if name in parameters:
        return parameters[name]
    is_elsewhere = name in module.__dict__ or name in module._buffers or hasattr(type(module), name)
    return getattr(module, name) if is_elsewhere else None
