"""The fused ops of a decoder layer, for a decode step. They have no gradients, so they are not public.

A weight is (data, scales or None, format code, bias or None), and a norm is (weight, epsilon, weight offset).
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .._ops import ops
from .dispatch import fake

MOST_ROWS = 8  # For all but `step_attention`, which takes any batch.
MOST_WIDTH = 16384  # Of a row that is normalized.
MOST_POST_NORM_WIDTH = 8192
MOST_EXPERTS, MOST_TOP_K = 512, 16

project_qkv = ops.project_qkv.default
project_qkvz = ops.project_qkvz.default
project_gated = ops.project_gated.default
project_residual = ops.project_residual.default
post_norm = ops.post_norm.default
routed_experts = ops.routed_experts.default
step_attention = ops.step_attention.default


def _product(x: Tensor, weight: Tensor) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[0]))


@fake("project_qkv")
def _(x: Tensor, _norm: Tensor, _epsilon: float, _offset: float, *weights: Any) -> tuple[Tensor, ...]:
    return tuple(_product(x, weight) for weight in weights[::4])


@fake("project_qkvz")
def _(x: Tensor, _norm: Tensor, _epsilon: float, _offset: float, *weights: Any) -> tuple[Tensor, ...]:
    matrices = (*weights[::3], None, None)[:4]
    return tuple(_product(x, x.new_empty(0) if each is None else each) for each in matrices)


@fake("project_gated")
def _(x: Tensor, _norm: Tensor, _epsilon: float, _offset: float, gate: Tensor, *_: Any) -> Tensor:
    return _product(x, gate)


@fake("project_residual")
def _(x: Tensor, weight: Tensor, *_: Any) -> Tensor:
    return _product(x, weight)


@fake("post_norm")
@fake("routed_experts")
@fake("step_attention")
def _(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)
