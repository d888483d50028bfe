"""Attention dropout: the seed of a call, and the mask that the kernels derive from it."""

from __future__ import annotations

import torch
from torch import Tensor

_WORD = 0xFFFFFFFF


def draw_seed(q: Tensor, dropout_p: float) -> Tensor | None:
    """A torch op draws it, so checkpointing, torch.compile and CUDA graphs treat it as any random tensor."""
    return torch.randint(2**31 - 1, (2,), dtype=torch.int32, device=q.device) if dropout_p else None


def kept_scores(
    seed: Tensor,
    dropout_p: float,
    shape: tuple[int, int, int, int],
    kv_heads: int,
    starts: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """The mask of attention/dropout.h, of `shape` [B, Hq, Sq, Sk], and True where it keeps.

    For packed sequences, `starts` holds each one's first query and first key, both [B].
    """
    batch, query_heads, queries, keys = shape
    gqa_group = query_heads // max(kv_heads, 1)

    def count(end: int) -> Tensor:
        return torch.arange(end, device=seed.device)

    streams = count(batch * kv_heads).view(batch, kv_heads, 1, 1, 1)
    query_tokens, key_tokens = count(queries)[:, None], count(keys)
    if starts is not None:
        streams = streams[:1]
        query_tokens = query_tokens + starts[0].view(batch, 1, 1, 1, 1)
        key_tokens = key_tokens + starts[1].view(batch, 1, 1, 1, 1)
    rows = query_tokens * gqa_group + count(gqa_group)[:, None, None]
    row_words = _mixed(_mixed(seed[0] + streams) + rows) | 1
    key_words = _mixed(_mixed(seed[1] + streams) + key_tokens) | 1
    return (_product(row_words, key_words) > int(dropout_p * _WORD)).reshape(shape)


def _mixed(x: Tensor) -> Tensor:
    x = x & _WORD
    x = _product(x ^ (x >> 16), 0x85EBCA6B)
    x = _product(x ^ (x >> 13), 0xC2B2AE35)
    return x ^ (x >> 16)


def _product(a: Tensor, b: Tensor | int) -> Tensor:
    """Modulo 2**32. Taking `a` as signed keeps the product within int64."""
    return (a - (a >> 31 << 32)) * b & _WORD
