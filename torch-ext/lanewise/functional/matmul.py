"""Matmuls on quantized weights, which are read in their packed form."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._ops import ops
from .dispatch import (
    autocast_dtype,
    cast,
    check_first_order,
    check_tensor,
    fake,
    refused_gradients,
    reports_out_of_memory,
    wants_gradient,
)
from .formats import FORMATS, MXFP4_FORMAT
from .mxfp4 import packed_bytes
from .quantized import PackedWeight, input_features, packed_operands

_linear = ops.linear.default
_w4a4_matmul = ops.w4a4_matmul.default


def linear(x: Tensor, weight: PackedWeight, bias: Tensor | None = None) -> Tensor:
    """`F.linear` for a packed weight [N, K]: x [..., K] gives [..., N]. It has gradients for x and bias."""
    return _multiply("linear", x, *packed_operands("linear", "weight", weight), bias)


def mxfp4_matmul(x: Tensor, weight: tuple[Tensor, Tensor], bias: Tensor | None = None) -> Tensor:
    """`linear` for an MXFP4 pair."""
    return _multiply(
        "mxfp4_matmul", x, *packed_bytes("mxfp4_matmul", "weight", weight), MXFP4_FORMAT.code, bias
    )


def q4_0_matmul(
    x: Tensor, raw: Tensor, bias: Tensor | None = None, *, int4_activations: bool = False
) -> Tensor:
    """`linear` for GGUF's Q4_0 bytes, uint8 [N, K/32*18]. Each call repacks them: see `from_gguf`.

    `int4_activations` instead rounds each 32 activations to four bits, which is lossy and has no gradients.
    """
    if not int4_activations:
        check_tensor("q4_0_matmul", "raw", raw)
        if raw.dim() != 2:
            raise RuntimeError(f"q4_0_matmul: raw {list(raw.shape)} must have shape [N, K/32*18]")
        code = FORMATS["q4_0"].code
        codes, scales = ops.from_gguf(raw, code, "q4_0_matmul")
        return _multiply("q4_0_matmul", x, codes, scales, code, bias)
    x = _autocast("q4_0_matmul", x)
    return _W4A4Matmul.apply(x, bias, raw) if wants_gradient(x, bias) else _w4a4_matmul(x, raw, bias)


def _autocast(op: str, x: Tensor) -> Tensor:
    dtype = autocast_dtype(op, "x", x)
    return x if dtype is None else cast(x, dtype)


def _multiply(op: str, x: Tensor, codes: Tensor, scales: Tensor, code: int, bias: Tensor | None) -> Tensor:
    x = _autocast(op, x)
    if wants_gradient(x, bias):
        return _Linear.apply(x, bias, codes, scales, code, op)
    return _linear(x, codes, scales, code, bias, False, op)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, bias: Tensor | None, codes: Tensor, scales: Tensor, code: int, op: str
    ) -> Tensor:
        ctx.code, ctx.op = code, op
        ctx.save_for_backward(codes, scales)
        return _linear(x, codes, scales, code, bias, False, op)

    @staticmethod
    @reports_out_of_memory
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        check_first_order(ctx.op)
        grad_x = grad_bias = None
        if ctx.needs_input_grad[0]:
            grad_x = _linear(grad, *ctx.saved_tensors, ctx.code, None, True, ctx.op)
        if ctx.needs_input_grad[1]:
            grad_bias = grad.unsqueeze(0).sum(tuple(range(grad.dim())), dtype=torch.float32)
        return grad_x, grad_bias, None, None, None, None


class _W4A4Matmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, raw: Tensor) -> Tensor:
        ctx.save_for_backward(x, bias)
        return _w4a4_matmul(x, raw, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs = dict(zip(("x", "bias"), ctx.saved_tensors))
        reason = "int4_activations has no backward pass; train without it"
        return (*refused_gradients("q4_0_matmul", grad, inputs, ctx.needs_input_grad, reason), None)


@fake("linear")
def _(x: Tensor, codes: Tensor, scales: Tensor, code: int, bias: Any, backward: bool, op: str) -> Tensor:
    return x.new_empty((*x.shape[:-1], input_features(codes, scales, code) if backward else codes.shape[0]))


@fake("w4a4_matmul")
def _(x: Tensor, raw: Tensor, bias: Tensor | None) -> Tensor:
    return x.new_empty((*x.shape[:-1], raw.shape[0]))
