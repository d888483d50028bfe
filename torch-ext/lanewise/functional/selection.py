"""Top-k, and the scores that DeepSeek V4's indexer selects by."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._ops import ops
from .dispatch import autocast_dtype, cast, check_numbers, check_tensor, fake, forward_only

_topk = ops.topk.default
_indexer_scores = ops.indexer_scores.default


def topk(x: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The k largest values of the last dimension, and their int32 indices. k is at most 2048.

    They are ordered by value, then by lowest index. NaN ranks last, and -0 equals +0.
    """
    check_tensor("topk", "x", x)
    return forward_only("topk", _topk, {"x": x}, k)


def indexer_scores(
    q: Tensor, k: Tensor, weights: Tensor, *, visible: Tensor | None = None, scale: float = 1.0
) -> Tensor:
    """scale * sum over heads of weights * relu(q . k), as float32 [B, S, N].

    q is [B, S, heads, D], k is [B, N, D] and `weights` is [B, S, heads]. A query sees the first
    `visible` [B, S] keys, and the rest score -inf.
    """
    check_numbers("indexer_scores", scale=scale)
    dtype = autocast_dtype("indexer_scores", "q", q)
    if dtype is not None:
        q, k = cast(q, dtype), cast(k, dtype)
    tensors = {"q": q, "k": k, "weights": weights, "visible": visible}
    return forward_only("indexer_scores", _indexer_scores, tensors, scale)


@fake("topk")
def _(x: Tensor, k: int) -> tuple[Tensor, Tensor]:
    shape = (*x.shape[:-1], k)
    return x.new_empty(shape), x.new_empty(shape, dtype=torch.int32)


@fake("indexer_scores")
def _(q: Tensor, k: Tensor, *_: Any) -> Tensor:
    return q.new_empty((*q.shape[:2], k.shape[1]), dtype=torch.float32)
