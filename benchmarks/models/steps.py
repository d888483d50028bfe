"""A model's decode step and its prefill, as calls that a CUDA graph can replay with the same result."""

from __future__ import annotations

import inspect
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.cache_utils import StaticSlidingWindowLayer
from transformers.masking_utils import create_masks_for_generate

from ..workload import Call

_SPARE_SLOTS = 64


class _FullWindow(StaticSlidingWindowLayer):
    """transformers' own update copies an index from the host, which no graph can capture."""

    spare: Tensor

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> Any:
        # It moves the bytes that a real step moves, but stores them aside, so that every replay is the same.
        pairs: Any = ((self.keys, key_states), (self.values, value_states))
        return tuple(
            self.spare[i].copy_(torch.cat([old[:, :, 1:], new], 2)) for i, (old, new) in enumerate(pairs)
        )


def _random_cache(model: Any, batch: int, context: int) -> Any:
    config = model.config
    cache: Any = transformers.StaticCache(config=config, max_cache_len=context + _SPARE_SLOTS)
    for layer in cache.layers:
        shape = (2, batch, config.num_key_value_heads, context, config.head_dim)
        layer.update(*torch.randn(shape, dtype=model.dtype, device=model.device))
        if layer.is_sliding:
            if context < config.sliding_window:
                raise ValueError(f"the context must fill the window of {config.sliding_window}")
            layer.__class__, layer.spare = _FullWindow, torch.stack([layer.keys, layer.values])
    return cache


def _cache_keyword(model: Any) -> str:
    return "cache" if "cache" in inspect.signature(type(model).forward).parameters else "past_key_values"


def decode(model: Any, forward: Any, batch: int, context: int) -> Call:
    """One token for each row, on a static cache. The masks are made ahead, as `generate` makes them."""
    torch.manual_seed(1)
    tokens = torch.randint(model.config.vocab_size, (batch, 1), device=model.device)
    cache, positions = _random_cache(model, batch, context), torch.full_like(tokens, context)
    masks = create_masks_for_generate(model.config, model.model.embed_tokens(tokens), None, cache, positions)
    inputs = {"attention_mask": masks, "position_ids": positions, _cache_keyword(model): cache}
    lengths = [layer.cumulative_length for layer in cache.layers if not layer.is_sliding]

    def step() -> Tensor:
        logits = forward(tokens, **inputs).logits
        torch._foreach_sub_(lengths, 1)
        return logits

    return step


def prefill(model: Any, forward: Any, batch: int, context: int) -> Call:
    """A whole prompt into an empty cache, up to the last token's logits."""
    torch.manual_seed(1)
    tokens = torch.randint(model.config.vocab_size, (batch, context), device=model.device)
    keyword = _cache_keyword(model)
    return lambda: forward(tokens, logits_to_keep=1, **{keyword: transformers.DynamicCache()}).logits
