"""The experts of a mixture-of-experts layer, on dense or packed weights."""

from __future__ import annotations

from typing import Any, Union

import torch
from torch import Tensor

from .._ops import ops
from .dispatch import autocast_dtype, cast, check_first_order, check_numbers, fake, wants_gradient
from .quantized import PackedWeight, input_features, operands

Weight = Union[Tensor, PackedWeight]

_moe_experts = ops.moe_experts.default
_expert_matmul = ops.expert_matmul.default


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
    x, `weights`, the biases and a dense weight.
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

    An id outside [0, E) gives a row of zeros. It has gradients for x and a dense weight.
    """
    return multiply_slots(x, ids, weight, sums_slots=False)


def multiply_slots(x: Tensor, ids: Tensor, weight: Weight, sums_slots: bool) -> Tensor:
    """`expert_matmul`, or its sum over each token's slots, as [T, 1, N]."""
    dtype = autocast_dtype("expert_matmul", "x", x)
    if dtype is not None:
        x = cast(x, dtype)
    data, scales, code = _operands("expert_matmul", "weight", weight, dtype)
    if wants_gradient(x, data):
        return _ExpertMatmul.apply(x, ids, data, scales, code, sums_slots)
    return _expert_matmul(x, ids, data, scales, code, False, sums_slots)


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
        x, ids, weights, gate_up, _, down, *_ = tensors
        for_gate_up, _, for_down, _, for_gate_up_bias, for_down_bias = ctx.needs_input_grad[4:]
        grad_x, grad_weights, grad_gate_up, hidden = ops.moe_experts_backward(
            grad, *_in_schema_order(tensors, ctx.options), for_gate_up or for_down or for_gate_up_bias
        )
        x, grad, experts = x[:, None], grad[:, None], down.shape[0]
        return (
            None,
            grad_x,
            None,
            grad_weights,
            _weight_gradient(grad_gate_up, x, ids, gate_up) if for_gate_up else None,
            None,
            _weight_gradient(grad, hidden, ids, down) if for_down else None,
            None,
            _bias_gradient(grad_gate_up, x.new_ones(ids.shape), ids, experts) if for_gate_up_bias else None,
            _bias_gradient(grad, weights, ids, experts) if for_down_bias else None,
        )


class _ExpertMatmul(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, ids: Tensor, data: Tensor, scales: Tensor | None, code: int, sums_slots: bool
    ) -> Tensor:
        out = _expert_matmul(x, ids, data, scales, code, False, sums_slots)
        ctx.x_dims, ctx.code = x.dim(), code
        ctx.slots_share_x = x.dim() == 2 or bool(x.shape[1] == 1)
        ctx.save_for_backward(x if data.requires_grad else None, ids, data, scales)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        check_first_order("expert_matmul")
        x, ids, data, scales = ctx.saved_tensors
        grad_x = grad_weight = None
        if ctx.needs_input_grad[0]:
            grad_x = _expert_matmul(grad, ids, data, scales, ctx.code, True, ctx.slots_share_x)
            grad_x = grad_x.squeeze(1) if ctx.x_dims == 2 else grad_x
        if ctx.needs_input_grad[2]:
            grad_weight = _weight_gradient(grad, x[:, None] if ctx.x_dims == 2 else x, ids, data)
        return grad_x, None, grad_weight, None, None, None


def _weight_gradient(grad: Tensor, x: Tensor, ids: Tensor, weight: Tensor) -> Tensor:
    """Laid out as the weight is, or autograd would copy it."""
    experts, n, _ = weight.shape
    if weight.stride(1) == 1 and n % 8 == 0:
        return ops.expert_weight_gradient(x, grad, ids, experts).mT
    return ops.expert_weight_gradient(grad, x, ids, experts)


def _bias_gradient(grad: Tensor, factors: Tensor, ids: Tensor, experts: int) -> Tensor:
    """A bias is a weight whose input is each slot's factor. The op takes no fewer than 8 inputs."""
    inputs = factors.to(grad.dtype)[..., None].expand(-1, -1, 8)
    return ops.expert_weight_gradient(grad, inputs, ids, experts)[..., 0].contiguous()


@fake("moe_experts")
def _(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


@fake("moe_experts_backward")
def _(
    grad: Tensor, x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, *rest: Any
) -> tuple[Tensor, ...]:
    inner = gate_up.shape[1] // 2 if rest[-1] else 0
    rows = (x.new_empty((*ids.shape, features)) for features in (2 * inner, inner))
    return x.new_empty(x.shape), x.new_empty(ids.shape, dtype=torch.float32), *rows


@fake("expert_weight_gradient")
def _(grad: Tensor, x: Tensor, ids: Tensor, experts: int) -> Tensor:
    return x.new_empty((experts, grad.shape[2], x.shape[2]))


@fake("expert_matmul")
def _(
    x: Tensor, ids: Tensor, weight: Tensor, scales: Tensor | None, code: int, backward: bool, sum_slots: bool
) -> Tensor:
    k = input_features(weight, scales, code)
    return x.new_empty((x.shape[0], 1 if sum_slots else ids.shape[-1], k if backward else weight.shape[1]))
