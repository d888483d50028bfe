"""Matmuls on four-bit weights, which are read in their packed form."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._ops import ops
from .dispatch import (
    autocast_dtype,
    cast,
    check_first_order,
    fake,
    refused_gradients,
    reports_out_of_memory,
    wants_gradient,
)
from .mxfp4 import BLOCK_SIZE, packed_bytes

_mxfp4_matmul = ops.mxfp4_matmul.default
_q4_0_matmul = ops.q4_0_matmul.default


def mxfp4_matmul(x: Tensor, weight: tuple[Tensor, Tensor], bias: Tensor | None = None) -> Tensor:
    """`F.linear` for an MXFP4 weight [N, K]: x [..., K] gives [..., N]. It has gradients for x and bias."""
    blocks, scales = packed_bytes("mxfp4_matmul", "weight", weight)
    dtype = autocast_dtype("mxfp4_matmul", "x", x)
    if dtype is not None:
        x = cast(x, dtype)
    if wants_gradient(x, bias):
        return _Mxfp4Matmul.apply(x, blocks, scales, bias)
    return _mxfp4_matmul(x, blocks, scales, bias, False)


def q4_0_matmul(
    x: Tensor, raw: Tensor, bias: Tensor | None = None, *, int4_activations: bool = False
) -> Tensor:
    """`F.linear` for GGUF's Q4_0 bytes, uint8 [N, K/32*18]. It has no gradients.

    `int4_activations` also rounds each 32 activations to four bits, which is lossy.
    """
    dtype = autocast_dtype("q4_0_matmul", "x", x)
    if dtype is not None:
        x = cast(x, dtype)
    if wants_gradient(x, bias):
        return _Q4Matmul.apply(x, bias, raw, int4_activations)
    return _q4_0_matmul(x, raw, bias, int4_activations)


class _Mxfp4Matmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, blocks: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(blocks, scales)
        return _mxfp4_matmul(x, blocks, scales, bias, False)

    @staticmethod
    @reports_out_of_memory
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        check_first_order("mxfp4_matmul")
        blocks, scales = ctx.saved_tensors
        grad_x = grad_bias = None
        if ctx.needs_input_grad[0]:
            grad_x = _mxfp4_matmul(grad, blocks, scales, None, True)
        if ctx.needs_input_grad[3]:
            grad_bias = grad.unsqueeze(0).sum(tuple(range(grad.dim())), dtype=torch.float32)
        return grad_x, None, None, grad_bias


class _Q4Matmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, raw: Tensor, int4_activations: bool) -> Tensor:
        ctx.save_for_backward(x, bias)
        return _q4_0_matmul(x, raw, bias, int4_activations)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs = dict(zip(("x", "bias"), ctx.saved_tensors))
        reason = "Q4_0 has no backward pass; train through mxfp4_matmul"
        return (*refused_gradients("q4_0_matmul", grad, inputs, ctx.needs_input_grad, reason), None, None)


@fake("mxfp4_matmul")
def _(x: Tensor, blocks: Tensor, scales: Tensor, bias: Tensor | None, backward: bool) -> Tensor:
    return x.new_empty((*x.shape[:-1], scales.shape[-1] * BLOCK_SIZE if backward else scales.shape[0]))


@fake("q4_0_matmul")
def _(x: Tensor, raw: Tensor, bias: Tensor | None, int4_activations: bool) -> Tensor:
    return x.new_empty((*x.shape[:-1], raw.shape[0]))
