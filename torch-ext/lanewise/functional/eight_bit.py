"""Attention with eight-bit products, for prefill."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._ops import ops
from .dispatch import autocast_dtype, cast, check_numbers, check_tensor, fake, forward_only

_fp8_attention = ops.fp8_attention.default
_int8_attention = ops.int8_attention.default


def fp8_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_scale: float,
    k_scale: float,
    v_scale: float,
    *,
    softmax_scale: float | None = None,
    causal: bool = False,
) -> Tensor:
    """Attention of float8_e4m3fn q [B, Sq, Hq, D] over k and v [B, Sk, Hkv, D], in bfloat16.

    Each tensor stands for itself times its scale, a positive number. A causal mask aligns bottom-right.
    """
    check_tensor("fp8_attention", "q", q)
    scales = {"q_scale": q_scale, "k_scale": k_scale, "v_scale": v_scale}
    check_numbers("fp8_attention", **scales, softmax_scale=softmax_scale)
    tensors = {"q": q, "k": k, "v": v}
    return forward_only("fp8_attention", _fp8_attention, tensors, *scales.values(), softmax_scale, causal)


def int8_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    softmax_scale: float | None = None,
    causal: bool = False,
    fp8_v: bool = False,
) -> Tensor:
    """Approximate attention of q [B, Sq, Hq, D] over k and v [B, Sk, Hkv, D].

    It rounds q, and k less its mean, to int8, and with `fp8_v` rounds v to e4m3. RDNA3, which would gain
    nothing, rounds none. A causal mask aligns bottom-right.
    """
    check_numbers("int8_attention", softmax_scale=softmax_scale)
    dtype = autocast_dtype("int8_attention", "q", q)
    if dtype is not None:
        q, k, v = cast(q, dtype), cast(k, dtype), cast(v, dtype)
    return forward_only(
        "int8_attention", _int8_attention, {"q": q, "k": k, "v": v}, softmax_scale, causal, fp8_v
    )


@fake("fp8_attention")
def _(q: Tensor, *_: Any) -> Tensor:
    return q.new_empty(q.shape, dtype=torch.bfloat16)


@fake("int8_attention")
def _(q: Tensor, *_: Any) -> Tensor:
    return q.new_empty(q.shape)
