"""Lets a graph advance a `DynamicCache`.

Each layer's tensors become views of buffers of ours. The kernels find those through a table on the GPU, so
one graph serves every cache, and a buffer can simply be replaced.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer, LinearAttentionLayer

from .. import internals
from ..step_mask import NotReplayableError
from .fp8_layers import Fp8Layer, Fp8SlidingWindowLayer
from .kv_buffer import KvBuffer
from .state_buffer import StateBuffer

_BUFFERS: dict[type, Any] = {
    DynamicLayer: KvBuffer,
    DynamicSlidingWindowLayer: KvBuffer,
    Fp8Layer: KvBuffer,
    Fp8SlidingWindowLayer: KvBuffer,
    LinearAttentionLayer: StateBuffer,
}


class Table:
    """What a step reads of the cache. Its address is in the graph, and its values are not."""

    def __init__(self, batch: int, layers: int, device: torch.device) -> None:
        # The tokens so far, padding included, and then each row's left padding.
        self.lengths = torch.zeros(1 + batch, dtype=torch.int64, device=device)
        self.places = torch.zeros(layers, 3, dtype=torch.int64, device=device)  # Each buffer's `place`.
        self.descales: dict[int, Tensor] = {}  # Of each FP8 layer.

    def set_descales(self, index: int, descales: Tensor) -> None:
        self.descales.setdefault(index, torch.empty_like(descales)).copy_(descales)


def cached_tokens(cache: Any) -> int:
    """From a layer with keys. A recurrent one keeps its count on the device, where a read would sync."""
    return next((each for each in cache.layers if isinstance(each, DynamicLayer)), cache).get_seq_length()


class Buffers:
    def __init__(self, cache: Any) -> None:
        self._cache = cache
        self.layers = {i: each for i, each in enumerate(cache.layers) if not internals.caches_nothing(each)}
        self.held: dict[int, Any] = {}  # The buffer of each of those.
        for layer in self.layers.values():
            if type(layer) not in _BUFFERS:
                raise NotReplayableError(f"its cache has a {type(layer).__name__}")
        # All that a graph assumes of the cache.
        self.form = tuple((i, _BUFFERS[type(each)].form_of(each)) for i, each in self.layers.items())
        if (
            len({each.get_seq_length() for each in self.layers.values() if isinstance(each, DynamicLayer)})
            != 1
        ):
            raise NotReplayableError("its layers do not hold one number of keys")

    def form_for(self, tokens: int) -> Any:
        return self.form

    def make_room(self, tokens: int, table: Table) -> None:
        length, has_moved = cached_tokens(self._cache), False
        for i, layer in self.layers.items():
            if i not in self.held or not self.held[i].can_take(tokens, length):
                self.held[i], has_moved = _BUFFERS[type(layer)](layer, length), True
                if isinstance(layer, Fp8Layer):
                    table.set_descales(i, layer.descales)
        if has_moved:
            places = [self.held[i].place if i in self.held else (0, 0, 0) for i in range(len(table.places))]
            table.places.copy_(torch.tensor(places, device="cpu"))
        table.lengths[:1].fill_(length)

    def commit(self, tokens: int) -> None:
        """Shows the cache the tokens that a step has written."""
        length = cached_tokens(self._cache) + tokens
        for buffer in self.held.values():
            buffer.commit(tokens, length)

    def release(self) -> None:
        """Leaves the cache tensors of its own, with no spare room."""
        while self.held:
            self.held.popitem()[1].release()


def left_padding(mask: Tensor) -> Tensor:
    kept = mask.bool()
    if (kept[:, :-1] & ~kept[:, 1:]).any():
        raise NotReplayableError("the attention mask has padding after a token")
    return (~kept).sum(1)
