"""The experts of a mixture-of-experts layer, on dense or MXFP4 weights."""

from __future__ import annotations

from typing import Any, Union

import torch
from torch import Tensor

from .._ops import ops
from .dispatch import (
    autocast_dtype,
    cast,
    check_first_order,
    check_numbers,
    fake,
    refused_gradients,
    wants_gradient,
)
from .mxfp4 import BLOCK_SIZE, packed_bytes

Weight = Union[Tensor, tuple[Tensor, Tensor]]

_moe_experts = ops.moe_experts.default
_expert_matmul = ops.expert_matmul.default

_FROZEN = (
    "expert weights and biases are frozen here; set requires_grad=False, or train them with transformers' "
    '"grouped_mm" experts implementation'
)


def moe_experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Weight,
    down: Weight,
    *,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: str = "swiglu",
    limit: float | None = None,
    alpha: float = 1.702,
    interleaved: bool = False,
) -> Tensor:
    """Runs x [T, H] through the experts that ids [T, top_k] name, and sums them by `weights`.

    `gate_up` [E, 2I, H] and `down` [E, H, I] are dense or MXFP4. `activation` is "swiglu" or "gpt_oss", and
    is clamped if `limit` is given. An id outside [0, E) adds nothing. It has gradients for x and `weights`.
    """
    check_numbers("moe_experts", limit=limit, alpha=alpha)
    dtype = autocast_dtype("moe_experts", "x", x)
    if dtype is not None:
        x = cast(x, dtype)
    gate_up, gate_up_scales = _data_and_scales("moe_experts", "gate_up", gate_up, dtype)
    down, down_scales = _data_and_scales("moe_experts", "down", down, dtype)
    tensors = (x, ids, weights, gate_up, gate_up_scales, down, down_scales, gate_up_bias, down_bias)
    options = (activation, limit, alpha, interleaved)
    if wants_gradient(*tensors):
        return _Experts.apply(options, *tensors)
    return _moe_experts(*tensors, *options)


def expert_matmul(x: Tensor, ids: Tensor, weight: Weight) -> Tensor:
    """out[t, r] = weight[ids[t, r]] @ x[t], or @ x[t, r], for a dense or MXFP4 weight [E, N, K].

    An id outside [0, E) gives a row of zeros. It has a gradient for x.
    """
    dtype = autocast_dtype("expert_matmul", "x", x)
    if dtype is not None:
        x = cast(x, dtype)
    data, scales = _data_and_scales("expert_matmul", "weight", weight, dtype)
    if wants_gradient(x, data):
        return _ExpertMatmul.apply(x, ids, data, scales)
    return _expert_matmul(x, ids, data, scales, False, False)


def _data_and_scales(
    op: str, name: str, weight: Weight, autocast: torch.dtype | None
) -> tuple[Tensor, Tensor | None]:
    if not isinstance(weight, Tensor):
        return packed_bytes(op, name, weight)
    if autocast is None or weight.dtype == autocast:
        return weight, None
    if weight.dim() == 3 and weight.stride(0) == 0:  # Experts that share storage are cast once.
        return cast(weight[:1], autocast).expand(weight.shape), None
    return cast(weight, autocast), None


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, options: Any, *tensors: Any) -> Tensor:
        ctx.options = options
        ctx.save_for_backward(*tensors)
        return _moe_experts(*tensors, *options)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        check_first_order("moe_experts")
        tensors = ctx.saved_tensors
        names = ("gate_up", "gate_up.scales", "down", "down.scales", "gate_up_bias", "down_bias")
        frozen = dict(zip(names, tensors[3:]))
        refused = refused_gradients("moe_experts", grad, frozen, ctx.needs_input_grad[4:], _FROZEN)
        grad_x, grad_weights = ops.moe_experts_backward(grad, *tensors, *ctx.options)
        return (None, grad_x, None, grad_weights, *refused)


class _ExpertMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, ids: Tensor, data: Tensor, scales: Tensor | None) -> Tensor:
        out = _expert_matmul(x, ids, data, scales, False, False)
        ctx.x_dims = x.dim()
        ctx.slots_share_x = x.dim() == 2 or bool(x.shape[1] == 1)
        ctx.save_for_backward(ids, data, scales)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        check_first_order("expert_matmul")
        ids, data, scales = ctx.saved_tensors
        (refused,) = refused_gradients(
            "expert_matmul", grad, {"weight": data}, ctx.needs_input_grad[2:], _FROZEN
        )
        grad_x = _expert_matmul(grad, ids, data, scales, True, ctx.slots_share_x)
        return grad_x.squeeze(1) if ctx.x_dims == 2 else grad_x, None, refused, None


@fake("moe_experts")
def _(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


@fake("moe_experts_backward")
def _(grad: Tensor, x: Tensor, ids: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(ids.shape, dtype=torch.float32)


@fake("expert_matmul")
def _(
    x: Tensor, ids: Tensor, weight: Tensor, scales: Tensor | None, backward: bool, sum_slots: bool
) -> Tensor:
    k = weight.shape[-1] if scales is None else scales.shape[-1] * BLOCK_SIZE
    return x.new_empty((x.shape[0], 1 if sum_slots else ids.shape[-1], k if backward else weight.shape[1]))
