"""The norms, the rotary and the grouped projection, whose forms no other model's have."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...functional.experts import expert_matmul
from ...functional.tokenwise import rms_norm, suit_kernels
from ..projections import MOST_ROWS
from .calls import suits


def epsilon_of(norm: Any) -> float:
    """transformers renamed it within the versions that we support."""
    return norm.variance_epsilon if hasattr(norm, "variance_epsilon") else norm.eps


def run_norm(norm: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Its weight is f32 in a 16-bit model, or absent."""
    (x,), weight = (*args, *kwargs.values()), getattr(norm, "weight", None)
    fits = weight is None or (weight.dtype in (x.dtype, torch.float32) and weight.shape == x.shape[-1:])
    # A compiler does better, since it fuses the norm with its neighbours.
    if fits and x.shape[-1] % 8 == 0 and not torch.compiler.is_compiling() and suits(norm, x):
        return rms_norm(x, weight, epsilon_of(norm), 0.0)
    return type(norm).forward(norm, x)


def run_grouped_linear(linear: Any, x: Tensor) -> Tensor:
    """Each group is an expert that every token chooses."""
    groups, features, weight = linear.n_groups, x.shape[-1], linear.weight
    is_step = x.numel() <= MOST_ROWS * groups * features and features % 8 == 0
    if not (is_step and suit_kernels(x, weight) and suits(linear, x)):
        return type(linear).forward(linear, x)
    rows = x.reshape(-1, groups, features)
    ids = torch.arange(groups, dtype=torch.int32, device=x.device).expand(len(rows), -1)
    out = expert_matmul(rows, ids, weight.unflatten(0, (groups, -1)))
    return out.view(*x.shape[:-1], out.shape[-1])


def rotation_of(cos: Tensor, sin: Tensor) -> Tensor:
    """An f32 matrix for each pair of channels, [B, S, 1, pairs, 2, 2]. Its transpose undoes it."""
    cos, sin = cos[:, :, None, ::2], sin[:, :, None, ::2]
    return torch.stack([cos, -sin, sin, cos], -1).float().unflatten(-1, (2, 2))


def rotate_(heads: Tensor, rotation: Tensor) -> Tensor:
    """Rotates the last channels of [B, S, heads, D] in place. It takes two launches, and the model's nine."""
    pairs = heads[..., heads.shape[-1] - 2 * rotation.shape[3] :].unflatten(-1, (-1, 2))
    first, second = (pairs[..., None, :] * rotation).unbind(-1)
    if torch.compiler.is_compiling():  # It refuses a strided `out`.
        pairs.copy_(first + second)
    else:
        torch.add(first, second, out=pairs)
    return heads


def rotated(heads: Tensor, rotation: Tensor) -> Tensor:
    """For a module's output, which a hook may have kept."""
    return rotate_(heads.clone(), rotation)
