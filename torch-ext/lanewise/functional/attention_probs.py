"""flash-attn's `S_dmask`: the probabilities of a call with dropout, signed by its mask.

The kernels never store probabilities, so torch computes them again here. It is meant for tests.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .dropout import kept_scores

_TILE = 128  # flash-attn rounds both lengths up to this.


class Attended(NamedTuple):
    """A call that has run. `softmax` is its scale, causal, left and right windows, and softcap."""

    q: Tensor
    k: Tensor
    softmax: tuple[Any, ...]
    alibi_slopes: Tensor | None
    dropout_p: float
    seed: Tensor | None
    dtype: torch.dtype  # The output's, which autocast may have chosen.


def dense_probs(call: Attended, attn_mask: Tensor | None, doc_ids: Tensor | None) -> Tensor:
    q, k = call.q, call.k
    if call.seed is None:
        return q.new_empty(0, dtype=call.dtype)
    scores = _scores(call, k.shape[1] - q.shape[1])
    if attn_mask is not None:
        scores = scores + attn_mask if attn_mask.is_floating_point() else scores.where(attn_mask, -math.inf)
    if doc_ids is not None:
        scores = scores.where(doc_ids[:, None, :, None] == doc_ids[:, None, None, :], -math.inf)
    return _signed(call, scores)


def packed_probs(
    call: Attended, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_q: Any, max_k: Any
) -> Tensor:
    if call.seed is None:
        return call.q.new_empty(0, dtype=call.dtype)
    q, has_query = _as_batch(call.q, cu_seqlens_q, int(max_q))
    k, has_key = _as_batch(call.k, cu_seqlens_k, int(max_k))
    diagonals = (cu_seqlens_k.diff() - cu_seqlens_q.diff()).view(-1, 1, 1, 1)
    scores = _scores(call._replace(q=q, k=k), diagonals)
    scores = scores.where(has_query[:, None, :, None] & has_key[:, None, None, :], -math.inf)
    return _signed(call, scores, (cu_seqlens_q[:-1], cu_seqlens_k[:-1]))


def _as_batch(packed: Tensor, offsets: Tensor, longest: int) -> tuple[Tensor, Tensor]:
    """[sequences, longest, heads, channels], and which of those tokens exist."""
    tokens = offsets[:-1, None] + torch.arange(min(longest, len(packed)), device=packed.device)
    return packed[tokens.clamp(0, len(packed) - 1)], tokens < offsets[1:, None]


def _scores(call: Attended, diagonal: int | Tensor) -> Tensor:
    """f32 [B, Hq, Sq, Sk], and -inf outside the window. Query i sits at key i + diagonal."""
    scale, causal, left, right, softcap = call.softmax
    q, k = call.q.detach().float().transpose(1, 2), call.k.detach().float().transpose(1, 2)
    with torch.autocast(q.device.type, enabled=False):
        scores = q @ k.repeat_interleave(q.shape[1] // max(k.shape[1], 1), 1).mT
    scores = scores * (q.shape[3] ** -0.5 if scale is None else scale)
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    queries, keys = torch.arange(q.shape[2], device=q.device), torch.arange(k.shape[2], device=q.device)
    behind = queries[:, None] + diagonal - keys
    if call.alibi_slopes is not None:
        scores = scores - call.alibi_slopes[..., None, None] * behind.abs()
    if left >= 0:
        scores = scores.where(behind <= left, -math.inf)
    if causal or right >= 0:
        scores = scores.where(-behind <= (0 if causal else right), -math.inf)
    return scores


def _signed(call: Attended, scores: Tensor, starts: tuple[Tensor, Tensor] | None = None) -> Tensor:
    """exp(score - the row's maximum), and 0 where masked. Nothing else rounds to 0, which has no sign."""
    assert call.seed is not None
    scores, dtype = scores.detach(), call.dtype
    batch, heads, queries, keys = scores.shape
    kept = kept_scores(call.seed, call.dropout_p, (batch, heads, queries, keys), call.k.shape[-2], starts)
    largest = scores.amax(-1, keepdim=True) if keys else 0
    info = torch.finfo(dtype)
    smallest = info.tiny * info.eps if dtype == torch.float16 else info.tiny
    probs = (scores - largest).exp().clamp(min=smallest)
    probs = probs.where(kept, -probs).where(scores != -math.inf, 0).to(dtype)
    return torch.nn.functional.pad(probs, (0, -keys % _TILE, 0, -queries % _TILE))
