"""Attention over a KV cache, which it can append to."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._ops import ops
from .attention import empty_results, softmax_options
from .dispatch import (
    autocast_dtype,
    cast,
    check_tensor,
    fake,
    refused_gradients,
    reports_out_of_memory,
    wants_gradient,
)

_OP = "flash_attn_with_kvcache"
_attend = ops.flash_attn_with_kvcache.default
_append_and_attend = ops.flash_attn_append.default


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    s_aux: Tensor | None = None,
    return_lse: bool = False,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
) -> Any:
    """`flash_attn_func` over the first `cache_seqlens` [B] keys of a cache [B, capacity, Hkv, D].

    k and v [B, new, Hkv, D] are written into the cache at those lengths, and attended to as well.
    `rotary_cos` and `rotary_sin` [positions, rotary_dim / 2] rotate q and k first. `cache_batch_idx` [B]
    names each sequence's row of the cache, and `cache_leftpad` [B] its first key. With `block_table`
    [B, pages a sequence], the cache is [pages, page size, Hkv, D]. A sequence whose length is negative is
    padding: it writes nothing and gives 0. There are no gradients.

    A float8_e4m3fn cache stands for itself times `k_descale` or `v_descale`, f32 [B, Hkv] or None for 1.
    New keys and values are divided by those, then rounded and saturated.
    """
    lengths = (cache_seqlens, None) if isinstance(cache_seqlens, Tensor) else (None, cache_seqlens)
    softmax = softmax_options(_OP, 0.0, softmax_scale, causal, window_size, softcap)
    places = (*lengths, block_table, cache_batch_idx, cache_leftpad)
    options = (alibi_slopes, *softmax, *places, num_splits, k_descale, v_descale)
    rotary, return_lse = (rotary_cos, rotary_sin, rotary_interleaved), return_lse or return_softmax_lse
    dtype = autocast_dtype(_OP, "q", q)
    if dtype is None and not wants_gradient(
        q, k_cache, v_cache, k, v, s_aux, alibi_slopes, rotary_cos, rotary_sin, k_descale, v_descale
    ):
        out, lse = _run(q, k_cache, v_cache, k, v, s_aux, options, rotary, return_lse)
    else:
        inputs = {"q": q, "k_cache": k_cache, "v_cache": v_cache, "k": k, "v": v, "s_aux": s_aux}
        constants = {"alibi_slopes": alibi_slopes, "rotary_cos": rotary_cos, "rotary_sin": rotary_sin}
        constants.update(k_descale=k_descale, v_descale=v_descale)
        out, lse = _run_with_autocast_or_autograd(inputs, constants, dtype, options, rotary, return_lse)
    return (out, lse) if return_lse else out


def _run(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    s_aux: Tensor | None,
    options: tuple[Any, ...],
    rotary: tuple[Any, ...],
    return_lse: bool,
) -> tuple[Tensor, Tensor | None]:
    if k is None and v is None:
        if rotary[0] is not None or rotary[1] is not None:
            raise RuntimeError(f"{_OP}: k and v are None, but rotary_cos and rotary_sin need new keys")
        return _attend(q, k_cache, v_cache, s_aux, *options, return_lse)
    results = _append_and_attend(q, k_cache, v_cache, s_aux, *options, k, v, *rotary)
    if not torch.compiler.is_compiling():  # A compiled graph bumps the version counters itself.
        torch.autograd.graph.increment_version((k_cache, v_cache))
    return results


@reports_out_of_memory
def _run_with_autocast_or_autograd(
    inputs: dict[str, Any],
    constants: dict[str, Any],
    dtype: torch.dtype | None,
    options: tuple[Any, ...],
    rotary: tuple[Any, ...],
    return_lse: bool,
) -> tuple[Tensor, Tensor | None]:
    with torch.no_grad():
        operands = inputs if dtype is None else _autocast(inputs, dtype)
        out, lse = _run(**operands, options=options, rotary=rotary, return_lse=return_lse)
    for name, tensor in {**inputs, **constants}.items():
        if wants_gradient(tensor):
            out = _NoBackward.apply(out, tensor, name)
    return out if dtype is None else out.to(dtype), lse


def _autocast(inputs: dict[str, Any], dtype: torch.dtype) -> dict[str, Any]:
    """An append must write to the cache itself, not to a cast copy, so q, k and v take the cache's dtype."""
    names = ["q", "k_cache", "v_cache"]
    check_tensor(_OP, "k_cache", inputs["k_cache"])
    if inputs["k_cache"].dtype == torch.float8_e4m3fn:  # It serves queries of either dtype.
        names = ["q", "k", "v"]
    elif inputs["k"] is not None or inputs["v"] is not None:
        names, dtype = ["q", "k", "v"], inputs["k_cache"].dtype
    return {name: cast(tensor, dtype) if name in names else tensor for name, tensor in inputs.items()}


class _NoBackward(torch.autograd.Function):
    """Lets decoding run with gradients enabled, and raises if a backward pass then reaches `tensor`."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, tensor: Tensor, name: str) -> Tensor:
        ctx.name = name
        ctx.save_for_backward(tensor.new_empty(()).expand(tensor.shape))  # The shape alone: a cache changes.
        return out.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        reason = "attention over a cache has no backward pass; train through flash_attn_func"
        (refusal,) = refused_gradients(_OP, grad, {ctx.name: ctx.saved_tensors[0]}, [True], reason)
        return grad, refusal, None


@fake("flash_attn_append")
def _(q: Tensor, k_cache: Tensor, v_cache: Tensor, *arguments: Any) -> tuple[Tensor, Tensor | None]:
    # Before 2.13, Inductor copies the second of two mutated views, and reads the copy at the wrong offset.
    if torch.__version__ < "2.13" and k_cache.untyped_storage() is v_cache.untyped_storage():
        raise RuntimeError(
            f"{_OP}: k_cache and v_cache are views of one tensor; to append under torch.compile, "
            "allocate them apart or use torch 2.13 or later"
        )
    return empty_results(q, return_lse=True)
