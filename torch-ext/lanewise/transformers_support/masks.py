"""Turns transformers' masks into windows and packed sequences, or refuses them.

Only an unpadded causal, sliding or full mask is taken on trust. Any other is built in full, as eager
attention would see it, and its translation is checked against it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

UNBOUNDED = -1
_OWN_ATTENTION = "this model, which works on the attention mask itself"


def refuse(what: str, error: type[Exception] = RuntimeError) -> NoReturn:
    raise error(f'attn_implementation="lanewise" does not support {what}. Use "sdpa" or "eager".')


@dataclass
class Packing:
    """The tokens that take part, as (batch, position) indices, and the sequences that they form."""

    queries: tuple[Tensor, ...]
    keys: tuple[Tensor, ...]
    query_offsets: Tensor
    key_offsets: Tensor
    max_queries: int
    max_keys: int


@dataclass
class Mask:
    """Travels through the model in place of a mask tensor."""

    shape: tuple[int, int, int, int]
    window: tuple[int, int] | None  # None if it has no translation. A model may make a mask and never use it.
    packing: Packing | None = None
    ndim = 4

    def contiguous(self) -> Mask:
        return self

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        refuse(_OWN_ATTENTION)

    __getitem__ = __torch_function__

    def __getattr__(self, name: str) -> NoReturn:
        refuse(f"{_OWN_ATTENTION} (mask.{name})", AttributeError)


def _translate(visible: Tensor) -> Mask | None:
    """`visible` is [B,Sq,Sk]. Gives None unless a window over packed sequences means just the same."""
    batch, queries, keys = visible.shape
    has_keys, is_seen = visible.any(2), visible.any(1)
    if not has_keys.any():
        return None

    # Number the keys that some query sees, through the batch. Each query must see one unbroken run of them.
    numbers = (is_seen.flatten().cumsum(0) - 1).view(batch, keys)
    as_bytes = visible.view(torch.uint8)
    first = numbers.gather(1, as_bytes.argmax(2))[has_keys]
    last = numbers.gather(1, keys - 1 - as_bytes.flip(2).argmax(2))[has_keys]
    if visible.count_nonzero() != (last - first + 1).sum():
        return None

    # A query that shares no key with the one before it starts a sequence.
    starts = torch.cat([has_keys.new_ones(1), first[1:] > last[:-1]])
    sequence = starts.cumsum(0) - 1
    query_offsets = torch.cat([starts.nonzero()[:, 0], first.new_tensor([len(first)])])
    key_offsets = torch.cat([first[starts], numbers[-1, -1:] + 1])
    lowest, highest = key_offsets[sequence], key_offsets[sequence + 1] - 1
    diagonal = torch.arange(len(first), device=first.device) + highest + 1 - query_offsets[sequence + 1]

    left, right = max(0, int((diagonal - first).max())), max(0, int((last - diagonal).max()))
    if not (first.equal(lowest.maximum(diagonal - left)) and last.equal(highest.minimum(diagonal + right))):
        return None
    window = (UNBOUNDED if first.equal(lowest) else left, UNBOUNDED if last.equal(highest) else right)

    shape = (batch, 1, queries, keys)
    if len(key_offsets) == batch + 1 and has_keys.all() and is_seen.all():
        return Mask(shape, window)
    longest = (int(offsets.diff().max()) for offsets in (query_offsets, key_offsets))
    return Mask(
        shape,
        window,
        Packing(torch.where(has_keys), torch.where(is_seen), query_offsets, key_offsets, *longest),
    )


@torch._disable_dynamo
def from_tensor(mask: Tensor, batch: int, queries: int, real_queries: Tensor | None = None) -> Mask:
    """`mask` is boolean or additive. Queries outside `real_queries` are padding, and may see nothing."""
    if mask.ndim != 4 or mask.shape[1] != 1:
        refuse(f"a mask of shape {list(mask.shape)}, only [batch, 1, queries, keys]")
    if mask.dtype != torch.bool:
        if not mask.is_floating_point() or not ((mask == 0) | (mask <= -9000)).all():
            refuse("a mask that adds a bias to the scores")
        mask = mask == 0
    visible = mask[:, 0].expand(batch, queries, -1)
    translated = _translate(visible)
    if translated is None and real_queries is not None:
        translated = _translate(visible & real_queries[:, :, None])
    return translated or Mask((batch, 1, queries, visible.shape[2]), None)


def make_mask(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    mask_function: Callable[..., Any],
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    attention_mask: Tensor | Mask | None = None,
    **options: Any,
) -> Mask:
    """The function for `transformers.AttentionMaskInterface`."""
    from transformers import masking_utils

    if isinstance(attention_mask, Mask):  # `generate` makes it ahead of the model, for a static cache.
        return attention_mask

    padding = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    if padding is None or padding[:, kv_offset : kv_offset + kv_length].all():
        shape = (batch_size, 1, q_length, kv_length)
        if mask_function is masking_utils.bidirectional_mask_function:
            return Mask(shape, (UNBOUNDED, UNBOUNDED))
        # transformers allows the skip only when nothing is laid over a causal, sliding or chunked mask.
        local_size = options.get("local_size")
        is_chunked = local_size and getattr(options.get("config"), "attention_chunk_size", None)
        ends_at_last_key = isinstance(q_offset, int) and q_offset + q_length == kv_offset + kv_length
        if options.get("allow_is_causal_skip") and ends_at_last_key and not is_chunked and local_size != 0:
            return Mask(shape, (local_size - 1 if local_size else UNBOUNDED, 0))

    options.update(allow_is_causal_skip=False, allow_is_bidirectional_skip=False)
    dense: Any = masking_utils.sdpa_mask(
        batch_size=batch_size,
        q_length=q_length,
        kv_length=kv_length,
        q_offset=q_offset,  # type: ignore[arg-type]
        kv_offset=kv_offset,
        mask_function=mask_function,
        attention_mask=attention_mask,
        **options,
    )
    real_queries = None
    if padding is not None and q_offset + q_length <= padding.shape[1]:
        real_queries = padding[:, q_offset : q_offset + q_length]
    return from_tensor(dense, batch_size, q_length, real_queries)
