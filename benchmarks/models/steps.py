"""A model's decode step and its prefill, as calls that a CUDA graph can replay with the same result."""

from __future__ import annotations

import inspect
import statistics
import time
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.cache_utils import DynamicLayer, StaticSlidingWindowLayer
from transformers.masking_utils import create_masks_for_generate

from ..workload import Call

_SPARE_SLOTS = 64
_UNGRAPHED_LAPS = 3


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


def cache_keyword(model: Any) -> str:
    return "cache" if "cache" in inspect.signature(type(model).forward).parameters else "past_key_values"


def decode(model: Any, batch: int, context: int) -> Call:
    """One token for each row, on a static cache. The masks are made ahead, as `generate` makes them."""
    torch.manual_seed(1)
    tokens = torch.randint(model.config.vocab_size, (batch, 1), device=model.device)
    cache, positions = _random_cache(model, batch, context), torch.full_like(tokens, context)
    masks = create_masks_for_generate(model.config, model.model.embed_tokens(tokens), None, cache, positions)
    inputs = {"attention_mask": masks, "position_ids": positions, cache_keyword(model): cache}
    lengths = [layer.cumulative_length for layer in cache.layers if not layer.is_sliding]

    def step() -> Tensor:
        logits = model(tokens, **inputs).logits
        torch._foreach_sub_(lengths, 1)
        return logits

    return step


def prefill(model: Any, batch: int, context: int) -> Call:
    """A whole prompt into an empty cache, up to the last token's logits."""
    torch.manual_seed(1)
    tokens = torch.randint(model.config.vocab_size, (batch, context), device=model.device)
    positions, keyword = torch.arange(context, device=model.device)[None], cache_keyword(model)

    def empty_cache() -> Any:
        cache = transformers.DynamicCache()  # Its own sliding layers copy a size from the host.
        cache.layers = [DynamicLayer() for _ in model.model.layers]
        return cache

    embeddings = model.model.embed_tokens(tokens)
    masks = create_masks_for_generate(model.config, embeddings, None, empty_cache(), positions)
    inputs = {"attention_mask": masks, "position_ids": positions, "logits_to_keep": 1}
    return lambda: model(tokens, **inputs, **{keyword: empty_cache()}).logits


def wall_milliseconds(step: Call, device: torch.device) -> float:
    """With no graph, as `generate` runs a model by default."""
    laps = []
    for _ in range(_UNGRAPHED_LAPS):
        start = time.perf_counter()
        step()
        torch.get_device_module(device).synchronize()
        laps.append(time.perf_counter() - start)
    return statistics.median(laps) * 1e3
