"""The function for `transformers.AttentionInterface`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..attention import flash_attn_func, flash_attn_varlen_func
from .masks import UNBOUNDED, Mask, Packing, from_tensor, refuse

# Keywords that change the result, and that we cannot honour.
_UNSUPPORTED = {
    "position_bias": "a position bias",
    "head_mask": "a head mask",
    "indices": "sparse attention",
    "block_indices": "sparse attention",
    "sinks": "this model's form of sinks",
    "write_index": "continuous batching",
    "block_table": "continuous batching",
}


def _mask_for(given: Tensor | Mask | None, causal: bool, batch: int, queries: int, keys: int) -> Mask:
    if given is None:
        if causal and queries not in (1, keys):
            refuse(f"causal attention of {queries} queries to {keys} keys with no mask to align them")
        return Mask((batch, 1, queries, keys), (UNBOUNDED, 0 if causal else UNBOUNDED))
    mask = given if isinstance(given, Mask) else from_tensor(given, batch, queries)
    if mask.shape != (batch, 1, queries, keys):
        refuse(f"a mask of shape {list(mask.shape)} over {batch} rows of {queries} queries and {keys} keys")
    if mask.window is None:
        refuse(
            "this attention mask (a prefix or image block that looks ahead, say, or gaps inside a sliding "
            "window), only causal, sliding, chunked and full ones over padded or packed rows"
        )
    return mask


@torch._disable_dynamo  # Its shapes change with every token.
def _attend_packed(q: Tensor, k: Tensor, v: Tensor, packing: Packing, options: dict[str, Any]) -> Tensor:
    queries, keys, offsets = (
        tuple(tensor.to(q.device) for tensor in pair)
        for pair in (packing.queries, packing.keys, (packing.query_offsets, packing.key_offsets))
    )
    packed = flash_attn_varlen_func(
        q[queries], k[keys], v[keys], offsets[0], offsets[1], packing.max_queries, packing.max_keys, **options
    )
    return packed.new_zeros(q.shape).index_put_(queries, packed)


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | Mask | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    is_causal: bool | None = None,
    **extras: Any,
) -> tuple[Tensor, None]:
    """Takes [B,H,S,D] and gives [B,S,H,D]. As in eager attention, a window comes from the mask alone."""
    for keyword, what in _UNSUPPORTED.items():
        if extras.get(keyword) is not None:
            refuse(what)
    if extras.get("output_attentions"):
        refuse("output_attentions=True")

    q, k, v = (tensor.transpose(1, 2) for tensor in (query, key, value))
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    mask = _mask_for(attention_mask, causal, q.shape[0], q.shape[1], k.shape[1])
    documents = extras.get("cu_seq_lens_q")
    if documents is not None and len(documents) > len(q) + 1 and mask.packing is None:
        refuse("packed rows that the mask does not separate: give position_ids and use_cache=False")

    options: dict[str, Any] = {
        "dropout_p": dropout,
        "softmax_scale": scaling,
        "softcap": softcap or 0.0,
        "s_aux": s_aux,
    }
    options.update(window_size=mask.window)
    if mask.packing is None:
        return flash_attn_func(q, k, v, **options), None
    return _attend_packed(q, k, v, mask.packing, options), None
