"""Finds out what one of transformers' functions computes, by running it on the CPU."""

from __future__ import annotations

import math
from typing import Any, Callable

import torch
from torch import Tensor


def probe_values(*shape: int) -> Tensor:
    """Irregular values between -1 and 1, made without advancing the user's random generator."""
    return (
        torch.arange(1, math.prod(shape) + 1, dtype=torch.float64, device="cpu")
        .square()
        .sin()
        .float()
        .view(shape)
    )


def agree(function: Callable[..., Any], arguments: tuple[Any, ...], expected: Any) -> bool:
    try:
        with torch.no_grad():
            observed = function(*arguments)
    except (RuntimeError, TypeError, ValueError, LookupError, AttributeError):  # It expects other arguments.
        return False
    if isinstance(expected, tuple):
        is_alike = isinstance(observed, tuple) and len(observed) == len(expected)
        return is_alike and all(map(_close, observed, expected))
    return _close(observed, expected)


def _close(observed: Any, expected: Tensor) -> bool:
    is_alike = isinstance(observed, Tensor) and (observed.shape, observed.dtype) == (
        expected.shape,
        expected.dtype,
    )
    return is_alike and torch.allclose(observed, expected, 1e-5, 1e-6)
