"""Attention over a list of rows for each query, as in DeepSeek V4."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .._ops import ops
from .dispatch import autocast_dtype, cast, check_numbers, fake, forward_only

_sparse_attention = ops.sparse_attention.default


def sparse_attention(
    q: Tensor, kv: Tensor, indices: Tensor, *, s_aux: Tensor | None = None, softmax_scale: float | None = None
) -> Tensor:
    """Each query of q [B, S, H, D] attends to the rows of kv [B, N, D] that `indices` [B, S, n] lists.

    A row is both key and value, for every head. An index outside [0, N), such as -1, is skipped, and a
    repeated one counts each time. `s_aux` [H] holds the sinks.
    """
    check_numbers("sparse_attention", softmax_scale=softmax_scale)
    dtype = autocast_dtype("sparse_attention", "q", q)
    if dtype is not None:
        q, kv = cast(q, dtype), cast(kv, dtype)
    tensors = {"q": q, "kv": kv, "indices": indices, "s_aux": s_aux}
    return forward_only("sparse_attention", _sparse_attention, tensors, softmax_scale)


@fake("sparse_attention")
def _(q: Tensor, *_: Any) -> Tensor:
    return q.new_empty(q.shape)
