"""flash-attn's "qkvpacked" and "kvpacked" functions, whose inputs are stacked in one tensor."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .attention import flash_attn_func, flash_attn_varlen_func
from .dispatch import check_tensor


def _unstack(op: str, name: str, stacked: Tensor, *outer: str) -> tuple[Tensor, ...]:
    """Views, which the kernels read in place. `name` has a letter for each."""
    check_tensor(op, name, stacked)
    if stacked.dim() != len(outer) + 3 or stacked.shape[-3] != len(name):
        shape = f"[{', '.join(outer)}, {len(name)}, heads, head_size]"
        raise RuntimeError(f"{op}: {name} is {list(stacked.shape)}, but must have shape {shape}")
    return stacked.unbind(-3)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on qkv [B, S, 3, H, D]."""
    q, k, v = _unstack("flash_attn_qkvpacked_func", "qkv", qkv, "batch", "tokens")
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    return flash_attn_func(q, k, v, *options, deterministic, return_attn_probs)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on kv [B, Sk, 2, Hkv, D]."""
    k, v = _unstack("flash_attn_kvpacked_func", "kv", kv, "batch", "keys")
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    return flash_attn_func(q, k, v, *options, deterministic, return_attn_probs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int | Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` on qkv [T, 3, H, D]."""
    q, k, v = _unstack("flash_attn_varlen_qkvpacked_func", "qkv", qkv, "tokens")
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *options, deterministic, return_attn_probs
    )


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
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
) -> Any:
    """`flash_attn_varlen_func` on kv [Tk, 2, Hkv, D]."""
    k, v = _unstack("flash_attn_varlen_kvpacked_func", "kv", kv, "keys")
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    return flash_attn_varlen_func(
        q,
        k,
        v,
        cu_seqlens_q,
        cu_seqlens_k,
        max_seqlen_q,
        max_seqlen_k,
        *options,
        deterministic,
        return_attn_probs,
    )
