"""Attention, with flash-attn's names and conventions."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._ops import ops
from .attention_probs import Attended, dense_probs, packed_probs
from .dispatch import (
    autocast_dtype,
    cast,
    check_first_order,
    check_numbers,
    fake,
    forward_only,
    refused_gradients,
    wants_gradient,
)
from .dropout import draw_seed

_DENSE, _PACKED = "flash_attn_func", "flash_attn_varlen_func"
_FORWARD = {_DENSE: ops.flash_attn_func.default, _PACKED: ops.flash_attn_varlen_func.default}
_BACKWARD = {_DENSE: ops.flash_attn_backward.default, _PACKED: ops.flash_attn_varlen_backward.default}
_PAGED = ops.flash_attn_varlen_paged.default

_UNKNOWN_LENGTH = 1 << 30  # The op clamps it to the longest possible sequence.


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    s_aux: Tensor | None = None,
    attn_mask: Tensor | None = None,
    doc_ids: Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """Attention of q [B, Sq, Hq, D] over k and v [B, Sk, Hkv, D]. Gives out, or (out, lse [B, Hq, Sq]).

    Causal masks and windows align bottom-right. `s_aux` [Hq] holds sink logits. `attn_mask` is bool (True
    keeps) or additive, and broadcasts to [B, Hq, Sq, Sk]. Tokens with equal `doc_ids` [B, S] see each other.
    A row that sees no key gives 0. q, k, v and `s_aux` get gradients. Both passes are always deterministic.
    `return_attn_probs` gives flash-attn's (out, lse, S_dmask), whose last is empty without dropout.
    """
    softmax = softmax_options(_DENSE, dropout_p, softmax_scale, causal, window_size, softcap)
    options, wants_lse = (*softmax, dropout_p), return_lse or return_attn_probs
    out, lse, seed = _attend(
        _DENSE, q, k, v, s_aux, alibi_slopes, dropout_p, options, attn_mask, doc_ids, wants_lse
    )
    if return_attn_probs:
        call = Attended(q, k, softmax, alibi_slopes, dropout_p, seed, out.dtype)
        return out, lse, dense_probs(call, attn_mask, doc_ids)
    return (out, lse) if return_lse else out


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
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
    s_aux: Tensor | None = None,
    return_lse: bool = False,
) -> Any:
    """`flash_attn_func` over packed sequences: q [Tq, Hq, D], k and v [Tk, Hkv, D], lse [Hq, Tq].

    Sequence i spans cu_seqlens[i] to cu_seqlens[i + 1]. `max_seqlen_*` only help to choose a kernel, and
    are not read when they are tensors, unless they size an S_dmask. With `block_table` [B, pages a sequence],
    k and v are [pages, page size, Hkv, D], `cu_seqlens_k` gives only lengths, and there are no gradients.
    """
    softmax = softmax_options(_PACKED, dropout_p, softmax_scale, causal, window_size, softcap)
    offsets, wants_lse = (cu_seqlens_q, cu_seqlens_k), return_lse or return_attn_probs
    hints = (
        _UNKNOWN_LENGTH if isinstance(max_seqlen_q, Tensor) else max_seqlen_q,
        _UNKNOWN_LENGTH if isinstance(max_seqlen_k, Tensor) else max_seqlen_k,
    )
    if block_table is None:
        options = (*softmax, dropout_p, *hints)
        out, lse, seed = _attend(
            _PACKED, q, k, v, s_aux, alibi_slopes, dropout_p, options, *offsets, wants_lse
        )
    elif dropout_p != 0:
        raise RuntimeError(f"{_PACKED}: dropout_p is {dropout_p}, but must be 0 with block_table")
    else:
        options, seed = (*softmax, *hints, *offsets, block_table, wants_lse), None
        out, lse = _attend_to_pages(q, k, v, s_aux, alibi_slopes, options)
    if return_attn_probs:
        call = Attended(q, k, softmax, alibi_slopes, dropout_p, seed, out.dtype)
        return out, lse, packed_probs(call, *offsets, max_seqlen_q, max_seqlen_k)
    return (out, lse) if return_lse else out


def softmax_options(
    op: str, dropout_p: float, scale: float | None, causal: bool, window_size: tuple[int, int], softcap: float
) -> tuple[Any, ...]:
    check_numbers(op, softmax_scale=scale, softcap=softcap, dropout_p=dropout_p)
    try:
        left, right = window_size
    except (TypeError, ValueError):
        raise RuntimeError(
            f"{op}: window_size is {window_size!r}, but must be a pair (left, right)"
        ) from None
    return scale, causal, left, right, softcap


def _autocast(op: str, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    dtype = autocast_dtype(op, "q", q)
    return (q, k, v) if dtype is None else (cast(q, dtype), cast(k, dtype), cast(v, dtype))


def _attend(
    op: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    slopes: Tensor | None,
    dropout_p: float,
    options: tuple[Any, ...],
    first: Tensor | None,
    second: Tensor | None,
    return_lse: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Gives out, lse and the dropout's seed.

    `first` and `second` are `attn_mask` and `doc_ids`, or `cu_seqlens_q` and `cu_seqlens_k`.
    """
    q, k, v = _autocast(op, q, k, v)
    seed = draw_seed(q, dropout_p)
    if wants_gradient(q, k, v, sinks, first, slopes):
        out, lse = _Attention.apply(*_distinct(q, k, v, sinks, first, slopes, second), seed, op, options)
    else:
        out, lse, _ = _FORWARD[op](q, k, v, sinks, slopes, *options, first, second, seed, return_lse)
    return out, lse, seed


def _attend_to_pages(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, slopes: Tensor | None, options: tuple[Any, ...]
) -> tuple[Tensor, Tensor | None]:
    q, k, v = _autocast(_PACKED, q, k, v)
    inputs = {"q": q, "k": k, "v": v, "s_aux": sinks, "alibi_slopes": slopes}
    return forward_only(f"{_PACKED} with block_table", _PAGED, inputs, *options)


def _distinct(*tensors: Tensor | None) -> tuple[Tensor | None, ...]:
    """torch.compile cannot trace a Function that is given one tensor twice, as offsets often are."""
    if not torch.compiler.is_compiling():
        return tensors
    return tuple(tensor.view_as(tensor) if isinstance(tensor, Tensor) else tensor for tensor in tensors)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        first: Tensor | None,
        slopes: Tensor | None,
        second: Tensor | None,
        seed: Tensor | None,
        op: str,
        options: tuple[Any, ...],
    ) -> tuple[Tensor, Tensor]:
        out, lse, split_lse = _FORWARD[op](q, k, v, sinks, slopes, *options, first, second, seed, True)
        ctx.op, ctx.options = op, options
        ctx.save_for_backward(q, k, v, sinks, first, slopes, second, seed, out, lse, split_lse)
        ctx.mark_non_differentiable(lse)
        return out, lse

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor | None) -> tuple[Tensor | None, ...]:
        check_first_order(ctx.op)
        q, k, v, sinks, first, slopes, second, seed, *results = ctx.saved_tensors
        reason = (
            "masks and slopes are constants; detach it, or train it with torch's scaled_dot_product_attention"
        )
        constants = {"attn_mask": first, "alibi_slopes": slopes}
        refusals = refused_gradients(ctx.op, grad, constants, ctx.needs_input_grad[4:], reason)
        gradients = _BACKWARD[ctx.op](
            q, k, v, sinks, slopes, *ctx.options, first, second, seed, grad, *results, ctx.needs_input_grad[3]
        )
        return (*gradients, *refusals, None, None, None, None)


def empty_results(q: Tensor, return_lse: bool) -> tuple[Tensor, Tensor | None]:
    lse_shape = (*q.shape[:-3], q.shape[-2], q.shape[-3])
    return q.new_empty(q.shape), q.new_empty(lse_shape, dtype=torch.float32) if return_lse else None


@fake("flash_attn_func")
@fake("flash_attn_varlen_func")
def _(q: Tensor, *arguments: Any) -> tuple[Tensor | None, ...]:
    out, lse = empty_results(q, return_lse=arguments[-1])
    return out, lse, lse.new_empty(*lse.shape, 2) if lse is not None and q.is_cuda else None


@fake("flash_attn_varlen_paged")
@fake("flash_attn_with_kvcache")
def _(q: Tensor, *arguments: Any) -> tuple[Tensor, Tensor | None]:
    return empty_results(q, return_lse=arguments[-1])


@fake("flash_attn_backward")
@fake("flash_attn_varlen_backward")
def _(q: Tensor, k: Tensor, v: Tensor, *arguments: Any) -> tuple[Tensor | None, ...]:
    wants_sinks = arguments[-1]
    grad_sinks = q.new_empty(q.shape[-2], dtype=torch.float32) if wants_sinks else None
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape), grad_sinks
