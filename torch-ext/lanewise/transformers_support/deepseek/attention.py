"""Attention over a list of rows for each query: those in its window, and then compressed ones."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...functional.sparse import sparse_attention
from ..lazy_mask import UNBOUNDED, Mask
from ..step_mask import StepMask
from .calls import suits
from .indexer import ON_CHOICE, OTHER_FORM, has_known_compressor
from .tokenwise import rotate_, rotated, rotation_of

WINDOW_MASK = "sliding_attention"  # Its key in the model's dict of masks.
_MOST_HEAD_SIZE = 512


def why_unfit(attention: Any) -> str | None:
    if not has_known_compressor(attention):
        return OTHER_FORM
    size = attention.head_dim
    return f"the kernel does not take a head size of {size}" if size % 8 or size > _MOST_HEAD_SIZE else None


def run_attention(
    attention: Any,
    hidden_states: Tensor,
    position_embeddings: Any,
    position_ids: Any = None,
    attention_mask: Any = None,
    cache: Any = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    mask = attention_mask[WINDOW_MASK]
    if not _is_served(attention, mask, kwargs) or not suits(attention, hidden_states):
        kwargs.pop("cu_seq_lens_q", None)  # Eager attention ignores it, and compressed rows have no document.
        kwargs.update({} if cache is None else {"cache": cache})
        inputs = hidden_states, position_embeddings, position_ids, attention_mask
        return type(attention).forward(attention, *inputs, **kwargs)

    step = mask.step if isinstance(mask, StepMask) else None
    angles = position_embeddings[attention.rope_layer_type]
    rotation = rotation_of(*angles) if step is None else step.rotation(attention.rope_layer_type, angles)
    rotate = rotated if step is None else rotate_  # A step has no hooks.
    latent = attention.q_a_norm(attention.q_a_proj(hidden_states))
    q = attention.q_b_proj(latent).unflatten(2, (attention.num_heads, -1))
    q = rotate(attention.q_b_norm(q), rotation)
    kv = rotate(attention.kv_norm(attention.kv_proj(hidden_states))[:, :, None], rotation)[:, :, 0]
    if step is not None:
        kv, lists = step.append(attention, kv, hidden_states, latent, rotation)
    else:
        if cache is not None:
            kv = cache.update(kv[:, None], kv[:, None], attention.layer_idx, kwargs=kwargs)[0][:, 0]
        lists = _window_lists(mask, kv.device)
        if attention.compressor is not None:
            given = hidden_states, latent, position_ids, attention_mask["compression"], cache
            rows, chosen = _compress(attention.compressor, given, kwargs)
            lists = torch.cat([lists, torch.where(chosen < 0, -1, chosen + kv.shape[1])], 2)
            kv = torch.cat([kv, rows], 1)

    out = sparse_attention(q, kv, lists, s_aux=attention.sinks, softmax_scale=attention.scaling)
    groups = rotate_(out, rotation.mT).flatten(2).unflatten(2, (attention.config.o_groups, -1))
    return attention.o_b_proj(attention.o_a_proj(groups).flatten(2)), None


def _is_served(attention: Any, mask: Any, kwargs: dict[str, Any]) -> bool:
    if (attention.training and attention.attention_dropout) or "past_key_values" in kwargs:
        return False
    if kwargs.get("output_attentions", attention.config.output_attentions):
        return False
    if isinstance(mask, Mask):  # A list can hide a key, but cannot bias it.
        return mask.attn_mask is None or mask.attn_mask.dtype == torch.bool
    return isinstance(mask, StepMask)


def _lists_of(seen: Tensor) -> Tensor:
    return torch.where(seen, torch.arange(seen.shape[-1], dtype=torch.int32, device=seen.device), -1)


def _window_lists(mask: Mask, device: torch.device) -> Tensor:
    """[B, S, n]: the keys that each query sees, and -1 for any other."""
    (batch, _, queries, keys), (left, right) = mask.shape, mask.window
    if left == UNBOUNDED or right != 0:
        return _lists_of(mask.built()[:, 0].to(device))
    keys = keys if mask.filled is None else mask.filled
    left = min(left, keys - 1)

    def windows(values: Tensor) -> Tensor:
        return F.pad(values, (left, 0), value=-1)[:, keys - queries :].unfold(1, left + 1, 1)

    if mask.attn_mask is None:
        lists = windows(torch.arange(keys, dtype=torch.int32, device=device)[None])
    else:  # Beside a window, it is only the padding.
        lists = windows(_lists_of(mask.attn_mask[:, 0, 0].to(device)))
    if mask.doc_ids is not None:
        documents = mask.doc_ids.to(device)
        lists = torch.where(windows(documents) == documents[..., None], lists, -1)
    return lists.expand(batch, -1, -1)


def _compress(compressor: Any, inputs: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """Every compressed row so far, and each query's list of them."""
    choices: list[Tensor] = []
    rows, seen = compressor(*inputs, **kwargs, **{ON_CHOICE: lambda chosen: choices.append(chosen)})
    return rows[:, 0], choices[0] if choices else _lists_of(seen)
