"""Lets a graph append to a `DynamicCache`.

Each layer's keys and values become views of a buffer with room to spare. The kernel finds the buffers through
a table on the GPU, so one graph serves every cache, and a buffer that is full can simply be replaced.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from ..step_mask import NotReplayableError

_LEAST_ROOM = 128  # In tokens. A sliding layer never gets more.
_GROWTH = 8  # A full layer gets this share of its length as room.


class Table:
    """What a step reads of the cache. Its address is in the graph, and its values are not."""

    def __init__(self, batch: int, layers: int, device: torch.device) -> None:
        # The tokens so far, padding included, and then each row's left padding.
        self.lengths = torch.zeros(1 + batch, dtype=torch.int64, device=device)
        # For each layer: its buffer's address and capacity, and the position of the first token in it.
        self.places = torch.zeros(layers, 3, dtype=torch.int64, device=device)


class _Buffer:
    def __init__(self, layer: Any, length: int) -> None:
        batch, heads, held, head_size = layer.keys.shape
        self.capacity = held + (_LEAST_ROOM if layer.is_sliding else max(_LEAST_ROOM, held // _GROWTH))
        self.first = length - held
        self.data = layer.keys.new_empty(2, batch, heads, self.capacity, head_size)
        self._keys, self._values = self.data
        old_keys, old_values = layer.keys, layer.values
        self.show(layer, held, length)
        layer.keys.copy_(old_keys)
        layer.values.copy_(old_values)

    def show(self, layer: Any, held: int, length: int) -> None:
        start = length - self.first - held
        layer.keys = self._shown_keys = self._keys.narrow(2, start, held)
        layer.values = self._shown_values = self._values.narrow(2, start, held)

    def holds(self, layer: Any, length: int) -> bool:
        """Whether the layer's tensors are still views of ours, as they are after a `crop`."""
        if layer.keys is self._shown_keys and layer.values is self._shown_values:
            return True
        start = length - self.first - layer.keys.shape[2]
        return start >= 0 and all(
            theirs.data_ptr() == ours.data_ptr() + start * ours.stride(2) * ours.element_size()
            and theirs.stride() == ours.stride()
            for theirs, ours in ((layer.keys, self._keys), (layer.values, self._values))
        )


class KvBuffers:
    def __init__(self, cache: Any) -> None:
        self._cache = cache
        self._buffers: list[Any] = [None] * len(cache.layers)
        for layer in cache.layers:
            if type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer):
                raise NotReplayableError(f"its cache has a {type(layer).__name__}")
            if not layer.is_initialized or layer.keys.dim() != 4 or layer.keys.shape != layer.values.shape:
                raise NotReplayableError("its layers do not all cache keys and values of one shape")
            if layer.get_seq_length() != cache.get_seq_length():
                raise NotReplayableError("its layers hold different numbers of tokens")
        self.windows = [layer.sliding_window if layer.is_sliding else None for layer in cache.layers]
        # All that a graph assumes of the cache.
        self.form = tuple(
            (*layer.keys.shape[:2], layer.keys.shape[3], layer.keys.dtype, layer.keys.device, window)
            for layer, window in zip(cache.layers, self.windows)
        )

    def data(self) -> list[Tensor]:
        return [buffer.data for buffer in self._buffers]

    def make_room(self, tokens: int, table: Table) -> None:
        length, has_moved = self._cache.get_seq_length(), False
        for i, (layer, buffer) in enumerate(zip(self._cache.layers, self._buffers)):
            if (
                not buffer
                or length + tokens - buffer.first > buffer.capacity
                or not buffer.holds(layer, length)
            ):
                self._buffers[i], has_moved = _Buffer(layer, length), True
        if has_moved:
            places = [(each.data.data_ptr(), each.capacity, each.first) for each in self._buffers]
            table.places.copy_(torch.tensor(places, device="cpu"))
        table.lengths[:1].fill_(length)

    def commit(self, tokens: int) -> None:
        """Shows the cache the tokens that a step has written."""
        length = self._cache.get_seq_length() + tokens
        for layer, buffer, window in zip(self._cache.layers, self._buffers, self.windows):
            held = layer.keys.shape[2] + tokens
            if window:
                layer.cumulative_length = length
                held = held if layer.record_past else min(held, window - 1)
            buffer.show(layer, held, length)

    def release(self) -> None:
        """Leaves the cache tensors of its own, with no spare room."""
        for i, layer in enumerate(self._cache.layers):
            if self._buffers[i] and layer.is_initialized:
                layer.keys, layer.values, self._buffers[i] = layer.keys.clone(), layer.values.clone(), None


def left_padding(mask: Tensor) -> Tensor:
    kept = mask.bool()
    if (kept[:, :-1] & ~kept[:, 1:]).any():
        raise NotReplayableError("the attention mask has padding after a token")
    return (~kept).sum(1)
