"""A decode step's dense projections, on the GEMV kernel that the experts use."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..functional.tokenwise import dense_matmul, suit_kernels

MOST_ROWS = 8  # The most that the GEMV kernel takes in one pass over the weight.


def run_linear(linear: Any, input: Tensor) -> Tensor:
    return project(input, linear.weight, linear.bias)


def project(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`, on our kernel for a decode step and on torch's otherwise."""
    features = weight.shape[-1]
    if (
        x.numel() <= MOST_ROWS * features
        and features % 8 == 0
        and not torch.is_autocast_enabled(x.device.type)
        and suit_kernels(x, weight, *(() if bias is None else (bias,)))
    ):
        return dense_matmul(x, weight, bias)
    return F.linear(x, weight, bias)
