"""The router of a mixture-of-experts layer."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._ops import ops
from .dispatch import check_first_order, check_numbers, check_tensor, fake, wants_gradient

_moe_route = ops.moe_route.default


def moe_route(
    logits: Tensor,
    top_k: int,
    *,
    scoring: str = "softmax",
    bias: Tensor | None = None,
    renormalize: bool = True,
    scale: float = 1.0,
    num_groups: int = 1,
    top_groups: int = 1,
    ids: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Picks experts from logits [T, E]. Gives ids, int32 [T, top_k], best first, and their float32 weights.

    `scoring` is "softmax", "sigmoid" or "sqrt_softplus". `bias` [E] and the groups steer selection only.
    Given `ids`, it selects nothing and weighs those. The weights have a gradient for the logits.
    """
    check_tensor("moe_route", "logits", logits)
    check_numbers("moe_route", scale=scale)
    options = (top_k, scoring, renormalize, scale, num_groups, top_groups)
    if isinstance(bias, Tensor) and bias.requires_grad:
        bias = bias.detach()  # It only steers the selection, so its gradient is zero.
    if wants_gradient(logits):
        return _Route.apply(logits, bias, ids, options)
    return _moe_route(logits, bias, ids, *options)


class _Route(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, bias: Tensor | None, given_ids: Tensor | None, options: Any
    ) -> tuple[Tensor, Tensor]:
        ids, weights = _moe_route(logits, bias, given_ids, *options)
        ctx.weight_options = options[:4]
        ctx.save_for_backward(logits, ids)
        return ids, weights

    @staticmethod
    def backward(ctx: Any, _: Tensor, grad: Tensor) -> tuple[Tensor | None, ...]:
        check_first_order("moe_route")
        return ops.moe_route_backward(grad, *ctx.saved_tensors, *ctx.weight_options), None, None, None


@fake("moe_route")
def _(logits: Tensor, bias: Tensor | None, ids: Tensor | None, top_k: int, *_: Any) -> tuple[Tensor, Tensor]:
    shape = (logits.shape[0], top_k)
    return logits.new_empty(shape, dtype=torch.int32), logits.new_empty(shape, dtype=torch.float32)


@fake("moe_route_backward")
def _(grad: Tensor, logits: Tensor, *_: Any) -> Tensor:
    return logits.new_empty(logits.shape)
