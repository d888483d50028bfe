"""The indexer, which chooses the compressed rows that a query attends to."""

from __future__ import annotations

import inspect
import sys
from typing import Any

import torch
from torch import Tensor

from ...functional.selection import indexer_scores, topk
from .calls import suits
from .tokenwise import rotated, rotation_of

# A keyword that the compressor passes on: a function to call with the choice, which it would make a mask of.
ON_CHOICE = "lanewise_on_choice"
_MOST_CHOSEN, _MOST_HEAD_SIZE = 2048, 256
_COMPRESS_KV = ["kv", "gate", "position_bias", "attention_mask", "tail", "overlap_groups", "kwargs"]
OTHER_FORM = "this version of transformers compresses keys in another way than 5.27"


def _compress_kv(module: Any) -> Any:
    return getattr(sys.modules[type(module).forward.__module__], "compress_kv", None)


def has_known_compressor(module: Any) -> bool:
    """For any module of the model's file."""
    function = _compress_kv(module)
    return function is not None and list(inspect.signature(function).parameters) == _COMPRESS_KV


def why_unfit(indexer: Any) -> str | None:
    if not has_known_compressor(indexer):
        return OTHER_FORM
    if indexer.head_dim % 8 or indexer.head_dim > _MOST_HEAD_SIZE:
        return f"the kernel does not take a head size of {indexer.head_dim}"
    return f"it chooses over {_MOST_CHOSEN} rows" if indexer.index_topk > _MOST_CHOSEN else None


def run_indexer(
    indexer: Any,
    hidden_states: Tensor,
    q_residual: Tensor,
    position_ids: Tensor,
    attention_mask: Tensor,
    cache: Any = None,
    **kwargs: Any,
) -> Tensor:
    """`attention_mask` counts each row's tokens before every position, and after the last."""
    if "past_key_values" in kwargs or not suits(indexer, hidden_states, q_residual):
        inputs = hidden_states, q_residual, position_ids, attention_mask
        return type(indexer).forward(
            indexer, *inputs, **kwargs, **({} if cache is None else {"cache": cache})
        )
    keys = _keys(indexer, hidden_states, attention_mask, cache)
    counts = attention_mask[:, -hidden_states.shape[1] - 1 :]
    visible = counts[:, 1:] * counts.diff() // indexer.compress_rate  # Padding sees none.
    if keys.shape[1] <= indexer.index_topk:
        chosen = torch.arange(keys.shape[1], dtype=torch.int32, device=keys.device)
    else:
        rotation = rotation_of(*indexer.rotary_emb(hidden_states, position_ids, "compress"))
        chosen = best_rows(indexer, hidden_states, q_residual, rotation, keys, visible)
    chosen = torch.where(chosen < visible[..., None], chosen, -1)
    if ON_CHOICE in kwargs:
        kwargs[ON_CHOICE](chosen)
    return chosen.long()


def best_rows(
    indexer: Any, hidden: Tensor, latent: Tensor, rotation: Tensor, keys: Tensor, visible: Tensor
) -> Tensor:
    """[B, S, index_topk]. A query that sees fewer rows gets others after them."""
    scorer = indexer.scorer
    q = rotated(indexer.q_b_proj(latent).unflatten(2, (indexer.num_heads, -1)), rotation)
    scale = scorer.softmax_scale * scorer.weights_scaling
    scores = indexer_scores(q, keys, scorer.weights_proj(hidden), visible=visible, scale=scale)
    return topk(scores, indexer.index_topk)[1]


def _keys(indexer: Any, hidden: Tensor, counts: Tensor, cache: Any) -> Tensor:
    """Every compressed key so far."""
    tail = None if cache is None else cache.get_compression_tail(indexer.layer_idx)
    projections = indexer.kv_proj(hidden), indexer.gate_proj(hidden)
    keys, positions, tail, groups = _compress_kv(indexer)(
        *projections, indexer.position_bias, counts, tail, 1
    )
    rotation = rotation_of(*indexer.rotary_emb(keys, positions, "compress"))
    keys = rotated(indexer.kv_norm(keys)[:, :, None], rotation)[:, :, 0]
    if cache is None:
        return keys
    return cache.update_compressed_states(
        keys, indexer.layer_idx, counts, hidden.shape[1], indexer.compress_rate, tail=tail, groups=groups
    )
