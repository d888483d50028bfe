"""Experts whose weights have low-rank terms beside them, as in LoRA. No weight is ever expanded."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Callable, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .experts import Weight, expert_matmul, multiply_slots


class LowRank(NamedTuple):
    """Adds `scale * b[e] @ a[e]` to the weight of expert e."""

    a: Tensor  # [E, rank, K]
    b: Tensor  # [E, N, rank]
    scale: float


class Adapted(NamedTuple):
    weight: Weight
    bias: Tensor | None
    terms: Sequence[LowRank]


def adapted_experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    first: Adapted,
    down: Adapted,
    activate: Callable[[Tensor], Tensor],
) -> Tensor:
    """`moe_experts`, with `activate` between the two projections."""
    inner = _project(x, ids, first, x.new_ones((*ids.shape, 1)), sums_slots=False)
    hidden = activate(inner.flatten(0, 1)).unflatten(0, ids.shape)
    # The routing weights go first, so that the products can sum each token's slots themselves.
    factors = weights[..., None].to(hidden.dtype)
    return _project(hidden * factors, ids, down, factors, sums_slots=True).squeeze(1).to(x.dtype)


def _project(x: Tensor, ids: Tensor, projection: Adapted, bias_factors: Tensor, sums_slots: bool) -> Tensor:
    """All the terms share one product, and so does the bias, as a term of rank 1."""
    out = multiply_slots(x, ids, projection.weight, sums_slots)
    inputs = [expert_matmul(x, ids, a.to(out.dtype)) * scale for a, _, scale in projection.terms]
    columns = [b for _, b, _ in projection.terms]
    if projection.bias is not None:
        inputs.append(bias_factors)
        columns.append(projection.bias[..., None])
    if not inputs:
        return out
    return out + multiply_slots(_joined(inputs, out.dtype), ids, _joined(columns, out.dtype), sums_slots)


def _joined(parts: list[Tensor], dtype: torch.dtype) -> Tensor:
    """Side by side, with zeros up to a K that the kernels take."""
    whole = torch.cat([part.to(dtype) for part in parts], -1)
    return F.pad(whole, (0, -whole.shape[-1] % 8))
