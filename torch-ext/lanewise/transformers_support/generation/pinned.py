"""Buffers at addresses that a graph holds, for caches that torch's own ops advance.

Those cannot look a buffer up in a table, as our attention kernel does. So the graphs own the memory, and a
cache moves in for a call and out again after it.
"""

from __future__ import annotations

import math
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from .buffers import Table, cached_tokens
from .store import Graphs

Layout = tuple[tuple[tuple[int, ...], torch.dtype], ...]

_LEAST_CAPACITY = 512  # In tokens. It doubles as the text grows.
_ALIGNMENT = 256
_MOST_KEPT_BYTES = 1 << 28  # Between calls. More is freed, and the next call may have to capture again.


class PinnedBuffers:
    """Has the interface of `Buffers`. A subclass says what its buffers are, and moves a cache in and out."""

    def __init__(self, cache: Any, table: Table, graphs: Graphs) -> None:
        self._cache, self._table, self._graphs = cache, table, graphs
        self.layers = dict(enumerate(cache.layers))
        self.held: dict[int, Any] = {}
        self.capacity = _LEAST_CAPACITY
        self._layout: Layout = ()
        self._starts: list[int] = []
        self._moved_in: Layout = ()

    def form_for(self, tokens: int) -> Any:
        """All that the next step's graph assumes of the cache. That includes an address, so it allocates."""
        length = cached_tokens(self._cache) + tokens
        if not self._layout or length > self.capacity:
            while length > self.capacity:
                self.capacity *= 2
            self._layout = tuple(self._shapes())
            sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in self._layout]
            self._starts = [0, *accumulate(size + -size % _ALIGNMENT for size in sizes)]
            if len(self._graphs.arena) < self._starts[-1]:
                self._graphs.arena = self._graphs.arena.new_empty(self._starts[-1])
        return self._layout, self._graphs.arena.data_ptr()

    def make_room(self, tokens: int, table: Table) -> None:
        if self._moved_in is not self._layout or not self._holds_cache():
            self.release()  # The new buffers may overlap the old.
            arena = self._graphs.arena[: self._starts[-1]].zero_()  # Masked rows must be finite too.
            self._move_in(
                [
                    arena[start:].view(dtype)[: math.prod(shape)].view(shape)
                    for (shape, dtype), start in zip(self._layout, self._starts)
                ]
            )
            self._moved_in = self._layout
        table.lengths[:1].fill_(cached_tokens(self._cache))

    def release(self) -> None:
        """Leaves the cache tensors of its own."""
        while self.held:
            index, buffers = self.held.popitem()
            self._move_out(self.layers[index], buffers)
        self._moved_in = ()

    def close(self, *, is_cache_needed: bool) -> None:
        """Must come before another call gets the graphs."""
        if is_cache_needed:
            self.release()
        self.held.clear()
        if len(self._graphs.arena) > _MOST_KEPT_BYTES:
            self._graphs.arena = self._graphs.arena.new_empty(0)

    def _holds_cache(self) -> bool:
        return True

    def _shapes(self) -> list[tuple[tuple[int, ...], torch.dtype]]:
        raise NotImplementedError

    def _move_in(self, buffers: list[Tensor]) -> None:
        """Fills `held`, given a tensor for each of `_shapes`."""
        raise NotImplementedError

    def _move_out(self, layer: Any, buffers: Any) -> None:
        raise NotImplementedError
