"""The experts of a mixture-of-experts layer, on dense or packed weights."""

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
from .quantized import PackedWeight, input_features, operands

Weight = Union[Tensor, PackedWeight]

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

    `gate_up` [E, 2I, H] and `down` [E, H, I] are dense or packed. `activation` is "swiglu", "gelu_tanh"
    or "gpt_oss", and is clamped if `limit` is given. An id outside [0, E) adds nothing. It has gradients for
    x and `weights`.
    """
    check_numbers("moe_experts", limit=limit, alpha=alpha)
    dtype = autocast_dtype("moe_experts", "x", x)
    if dtype is not None:
        x = cast(x, dtype)
    first = _operands("moe_experts", "gate_up", gate_up, dtype)
    second = _operands("moe_experts", "down", down, dtype)
    options = (activation, limit, alpha, interleaved)
    tensors = (x, ids, weights, *first[:2], *second[:2], gate_up_bias, down_bias)
    if wants_gradient(*tensors):
        return _Experts.apply((first[2], second[2], *options), *tensors)
    return _moe_experts(x, ids, weights, *first, *second, gate_up_bias, down_bias, *options)


def expert_matmul(x: Tensor, ids: Tensor, weight: Weight) -> Tensor:
    """out[t, r] = weight[ids[t, r]] @ x[t], or @ x[t, r], for a dense or packed weight [E, N, K].

    An id outside [0, E) gives a row of zeros. It has a gradient for x.
    """
    dtype = autocast_dtype("expert_matmul", "x", x)
    if dtype is not None:
        x = cast(x, dtype)
    data, scales, code = _operands("expert_matmul", "weight", weight, dtype)
    if wants_gradient(x, data):
        return _ExpertMatmul.apply(x, ids, data, scales, code)
    return _expert_matmul(x, ids, data, scales, code, False, False)


def _operands(
    op: str, name: str, weight: Weight, autocast: torch.dtype | None
) -> tuple[Tensor, Tensor | None, int]:
    if isinstance(weight, Tensor) and autocast is not None and weight.dtype != autocast:
        # Experts that share storage are cast once.
        is_shared = weight.dim() == 3 and weight.stride(0) == 0
        weight = cast(weight[:1], autocast).expand(weight.shape) if is_shared else cast(weight, autocast)
    return operands(op, name, weight)


def _in_schema_order(tensors: Any, options: Any) -> tuple[Any, ...]:
    """Puts each weight's format code after its scales."""
    return (*tensors[:5], options[0], *tensors[5:7], options[1], *tensors[7:], *options[2:])


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, options: Any, *tensors: Any) -> Tensor:
        ctx.options = options
        ctx.save_for_backward(*tensors)
        return _moe_experts(*_in_schema_order(tensors, options))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        check_first_order("moe_experts")
        tensors = ctx.saved_tensors
        names = ("gate_up", "gate_up.scales", "down", "down.scales", "gate_up_bias", "down_bias")
        frozen = dict(zip(names, tensors[3:]))
        refused = refused_gradients("moe_experts", grad, frozen, ctx.needs_input_grad[4:], _FROZEN)
        grad_x, grad_weights = ops.moe_experts_backward(grad, *_in_schema_order(tensors, ctx.options))
        return (None, grad_x, None, grad_weights, *refused)


class _ExpertMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, ids: Tensor, data: Tensor, scales: Tensor | None, code: int) -> Tensor:
        out = _expert_matmul(x, ids, data, scales, code, False, False)
        ctx.x_dims, ctx.code = x.dim(), code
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
        grad_x = _expert_matmul(grad, ids, data, scales, ctx.code, True, ctx.slots_share_x)
        return grad_x.squeeze(1) if ctx.x_dims == 2 else grad_x, None, refused, None, None


@fake("moe_experts")
def _(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


@fake("moe_experts_backward")
def _(grad: Tensor, x: Tensor, ids: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(ids.shape, dtype=torch.float32)


@fake("expert_matmul")
def _(
    x: Tensor, ids: Tensor, weight: Tensor, scales: Tensor | None, code: int, backward: bool, sum_slots: bool
) -> Tensor:
    k = input_features(weight, scales, code)
    return x.new_empty((x.shape[0], 1 if sum_slots else ids.shape[-1], k if backward else weight.shape[1]))
