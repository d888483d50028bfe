"""Attention, with flash-attn's names and conventions."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor

from ._dispatch import autocast_dtype, cast, fake, refused_gradients, wants_gradient
from ._ops import ops

_flash_attn = ops.flash_attn_func.default
_flash_attn_varlen = ops.flash_attn_varlen_func.default

_UNKNOWN_LENGTH = 1 << 30  # The op lowers it to the longest that a sequence could be.


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    *,
    s_aux: Tensor | None = None,
    attn_mask: Tensor | None = None,
    doc_ids: Tensor | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
) -> Any:
    """Attention of q [B, Sq, Hq, D] over k and v [B, Sk, Hkv, D]. Gives out, or (out, lse [B, Hq, Sq]).

    Causal masks and windows align bottom-right. `s_aux` [Hq] holds sink logits. A row that sees no key
    gives 0. Results are always deterministic.
    """
    if attn_mask is not None or doc_ids is not None:
        raise RuntimeError(
            f"flash_attn_func: {'doc_ids' if attn_mask is None else 'attn_mask'} was given, but only None is "
            "supported; use causal, window_size or flash_attn_varlen_func"
        )
    options = _options("flash_attn_func", dropout_p, softmax_scale, causal, window_size, softcap, return_lse)
    return _attend("flash_attn_func", _flash_attn, q, k, v, s_aux, options)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    *,
    s_aux: Tensor | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
) -> Any:
    """`flash_attn_func` over packed sequences: q [Tq, Hq, D], k and v [Tk, Hkv, D], lse [Hq, Tq].

    Sequence i spans cu_seqlens[i] to cu_seqlens[i + 1]. `max_seqlen_*` only help to choose a kernel, and
    are not read when they are tensors.
    """
    op = "flash_attn_varlen_func"
    options = _options(op, dropout_p, softmax_scale, causal, window_size, softcap, return_lse)
    packing = (
        cu_seqlens_q,
        cu_seqlens_k,
        _UNKNOWN_LENGTH if isinstance(max_seqlen_q, Tensor) else max_seqlen_q,
        _UNKNOWN_LENGTH if isinstance(max_seqlen_k, Tensor) else max_seqlen_k,
    )
    return _attend(op, _flash_attn_varlen, q, k, v, s_aux, options + packing)


def _options(
    op: str,
    dropout_p: float,
    scale: float | None,
    causal: bool,
    window_size: tuple[int, int],
    softcap: float,
    return_lse: bool,
) -> tuple[Any, ...]:
    if dropout_p != 0:
        raise RuntimeError(f"{op}: dropout_p is {dropout_p}, but only 0 is supported")
    if not isinstance(window_size, (tuple, list)) or len(window_size) != 2:
        raise RuntimeError(f"{op}: window_size is {window_size!r}, but must be a pair (left, right)")
    return scale, causal, window_size[0], window_size[1], softcap, return_lse


def _attend(
    op: str,
    kernel: Callable[..., Any],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    options: tuple[Any, ...],
) -> Any:
    dtype = autocast_dtype(op, "q", q)
    if dtype is not None:
        q, k, v = cast(q, dtype), cast(k, dtype), cast(v, dtype)
    if wants_gradient(q, k, v, sinks):
        out, lse = _Attention.apply(q, k, v, sinks, op, kernel, options)
    else:
        out, lse = kernel(q, k, v, sinks, *options)
    return out if lse is None else (out, lse)


class _Attention(torch.autograd.Function):
    """Lets a forward pass run with gradients on, and keeps a backward pass from silently missing them."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, op: str, kernel: Any, options: Any
    ) -> tuple[Tensor, Tensor | None]:
        out, lse = kernel(q, k, v, sinks, *options)
        ctx.op = op
        ctx.save_for_backward(q, k, v, sinks)
        if lse is not None:
            ctx.mark_non_differentiable(lse)
        return out, lse

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor | None) -> tuple[Tensor | None, ...]:
        inputs = dict(zip(("q", "k", "v", "s_aux"), ctx.saved_tensors))
        reason = "attention has no backward pass; train with torch's scaled_dot_product_attention"
        return (*refused_gradients(ctx.op, grad, inputs, ctx.needs_input_grad, reason), None, None, None)


@fake("flash_attn_func")
@fake("flash_attn_varlen_func")
def _(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> tuple[Tensor, Tensor | None]:
    return_lse = options[6]
    lse_shape = (*q.shape[:-3], q.shape[-2], q.shape[-3])
    return q.new_empty(q.shape), q.new_empty(lse_shape, dtype=torch.float32) if return_lse else None
