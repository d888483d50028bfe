"""The step of DeepSeek V4, whose cache holds a window of rows, and a compressed row for each group of tokens.

Tokens are counted for each sequence, without its padding. A layer's rows lie in one buffer: first the window
as a ring, and then the compressed ones. A compressor keeps its latest projections in a ring too. So a step
overwrites only what is no longer needed, and can be repeated or dropped.
"""

from __future__ import annotations

from typing import Any, Callable, NamedTuple, NoReturn

import torch
from torch import Tensor

from ..deepseek.attention import WINDOW_MASK
from ..deepseek.indexer import best_rows
from ..deepseek.tokenwise import rotate_, rotation_of
from ..step_mask import NotReplayableError, StepMask
from .buffers import Table, cached_tokens
from .pinned import PinnedBuffers
from .step import Step
from .store import Graphs

_COMPRESSOR, _INDEXER = "compressor", "indexer"  # The cache's names for its streams.
_LAYERS = ("DynamicSlidingWindowLayer", "DynamicSlidingWindowCompressedLayer")


class _Stream(NamedTuple):
    rate: int
    ring: Tensor  # [B, tokens, kv and gate], for the present group and, if groups overlap, the one before.
    rows: Tensor


class _Held(NamedTuple):
    rows: Tensor
    window: int
    streams: dict[str, _Stream]


def _pooled_tokens(counts: Tensor, stream: _Stream) -> Tensor:
    """[B, ring]: the tokens that make the row of the group which each sequence's next token is in."""
    last = torch.arange(stream.rate - stream.ring.shape[1], stream.rate, device=counts.device)
    return counts - counts % stream.rate + last


def _along(places: Tensor, rows: Tensor) -> Tensor:
    """[B, n] as an index for `gather` and `scatter_`."""
    return places[..., None].expand(-1, -1, rows.shape[2])


class CompressedBuffers(PinnedBuffers):
    """Until they are released, the cache shows only its length."""

    def __init__(self, model: Any, cache: Any, table: Table, graphs: Graphs) -> None:
        super().__init__(cache, table, graphs)
        for layer in cache.layers:
            if type(layer).__name__ not in _LAYERS or layer.get_seq_length() != cached_tokens(cache):
                raise NotReplayableError(f"its cache has a {type(layer).__name__}, or layers of two lengths")
            if layer.record_past or layer.keys.shape[2] >= layer.sliding_window:
                raise NotReplayableError("its compressed cache must be able to take drafted tokens back")
        self._rates = [model.config.compress_rates.get(each, 0) for each in model.config.layer_types]
        self._paddings = set(table.lengths[1:].tolist())

    @property
    def ending_rates(self) -> frozenset[int]:
        """The rates at which the next token ends a group. At other steps a compressor has nothing to pool."""
        length = cached_tokens(self._cache) + 1
        rates = filter(None, set(self._rates))
        return frozenset(
            rate for rate in rates if any((length - each) % rate == 0 for each in self._paddings)
        )

    def form_for(self, tokens: int) -> Any:
        if tokens != 1:
            raise NotReplayableError("its compressed cache takes one token at a time")
        return super().form_for(tokens), self.ending_rates

    def commit(self, tokens: int) -> None:
        for layer in self.layers.values():
            layer.cumulative_length += tokens

    def _shapes(self) -> list[tuple[tuple[int, ...], torch.dtype]]:
        shapes: list[tuple[tuple[int, ...], torch.dtype]] = []
        for layer, rate in zip(self.layers.values(), self._rates):
            (batch, _, _, size), groups = layer.keys.shape, -(-self.capacity // rate) if rate else 0
            shapes.append(((batch, layer.sliding_window + groups, size), layer.keys.dtype))
            for name, tail in getattr(layer, "compression_tails", {}).items():
                shapes.append((tuple(tail.shape), tail.dtype))
                if name == _INDEXER:
                    keys = layer.compressed_states[name]
                    shapes.append(((batch, groups, keys.shape[2]), keys.dtype))
        return shapes

    def _counts(self, layer: Any) -> Tensor:
        return layer.cumulative_length - self._table.lengths[1:, None]

    def _window_places(self, layer: Any, rows: Tensor) -> Tensor:
        """Where the rows that the cache keeps lie in the ring, oldest first."""
        kept = min(layer.cumulative_length, layer.sliding_window - 1)
        tokens = self._counts(layer) + torch.arange(-kept, 0, device=rows.device)
        return _along(tokens % layer.sliding_window, rows)

    def _move_in(self, buffers: list[Tensor]) -> None:
        unused = iter(buffers)
        for (index, layer), rate in zip(self.layers.items(), self._rates):
            held = _Held(next(unused), layer.sliding_window, {})
            held.rows.scatter_(1, self._window_places(layer, held.rows), layer.keys[:, 0])
            for name, tail in getattr(layer, "compression_tails", {}).items():
                ring = next(unused)
                stream = _Stream(
                    rate, ring, next(unused) if name == _INDEXER else held.rows[:, held.window :]
                )
                tokens, rows = _pooled_tokens(self._counts(layer), stream), layer.compressed_states[name]
                kv, gate = tail.chunk(2, -1)
                gate = gate.masked_fill(tokens[..., None] < 0, -torch.inf)  # No group is before the first.
                ring.scatter_(1, _along(tokens % ring.shape[1], ring), torch.cat([kv, gate], -1))
                layer.compressed_states[name] = stream.rows[:, : rows.shape[1]].copy_(rows)
                held.streams[name] = stream
            self.held[index] = held

    def _move_out(self, layer: Any, buffers: _Held) -> None:
        layer.keys = buffers.rows.gather(1, self._window_places(layer, buffers.rows))[:, None]
        layer.values, counts = layer.keys.clone(), self._counts(layer)
        for name, stream in buffers.streams.items():
            ring, tokens = stream.ring, _pooled_tokens(counts, stream)
            is_absent = (tokens < 0) | (tokens >= counts)
            tail = ring.gather(1, _along(tokens % ring.shape[1], ring))
            layer.compression_tails[name] = tail.masked_fill_(is_absent[..., None], 0)
            layer.compressed_states[name] = stream.rows[
                :, : -(-layer.cumulative_length // stream.rate)
            ].clone()


class CompressedStep(Step):
    def __init__(self, buffers: Any, *others: Any) -> None:
        super().__init__(buffers, *others)
        self._ending_rates = buffers.ending_rates
        self._counts = self._table.lengths[:1] - self._table.lengths[1:, None]
        self._shared: dict[Any, Tensor] = {}

    def attention_mask(self, given: Any) -> Any:
        return {WINDOW_MASK: StepMask(self)}

    def update(self, *_: Any, **__: Any) -> NoReturn:
        raise NotReplayableError("its attention runs the model's own code")

    def rotation(self, name: str, angles: tuple[Tensor, Tensor]) -> Tensor:
        return self._once(name, lambda: rotation_of(*angles))

    def append(
        self, attention: Any, row: Tensor, hidden: Tensor, latent: Tensor, rotation: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Gives the layer's rows with this token's among them, and the list of those that it attends to."""
        held: _Held = self._buffers[attention.layer_idx]
        self._advanced.append(attention.layer_idx)
        held.rows.scatter_(1, _along(self._place_in_ring(held.window), row), row)
        compressor, window = attention.compressor, held.window
        in_window = self._once(("window", window), lambda: self._listed(self._first(window), 1))
        if compressor is None:
            return held.rows, in_window

        stream, indexer = held.streams[_COMPRESSOR], compressor.indexer
        rate, groups = stream.rate, stream.rows.shape[1]
        self._compress(compressor, stream, hidden)
        if indexer is not None:
            self._compress(indexer, held.streams[_INDEXER], hidden)

        def lists(chosen: Tensor) -> Tensor:
            return torch.cat([in_window, self._listed(chosen, rate, window)], 2)

        if indexer is None or groups <= indexer.index_topk:
            return held.rows, self._once(("all", window, rate), lambda: lists(self._first(groups)))
        keys = held.streams[_INDEXER].rows
        return held.rows, lists(best_rows(indexer, hidden, latent, rotation, keys, self._visible(rate)))

    def _compress(self, module: Any, stream: _Stream, hidden: Tensor) -> None:
        (rate, ring, rows), counts = stream, self._counts
        size = ring.shape[1]
        new = torch.cat([module.kv_proj(hidden), module.gate_proj(hidden)], -1)
        ring.scatter_(1, _along(self._place_in_ring(size), ring), new)
        if rate not in self._ending_rates:
            return
        # A sequence whose group has not ended gets a row too. No list holds it, and it is written again.
        places = self._once(("pooled", rate, size), lambda: _pooled_tokens(counts, stream) % size)
        kv, gate = ring.gather(1, _along(places, ring)).unflatten(1, (-1, rate)).chunk(2, -1)
        gate = gate + module.position_bias.float()
        # Where groups overlap, the earlier gives the first half of its channels, and the later the second.
        kv, gate = (
            each.unflatten(3, (size // rate, -1)).diagonal(0, 1, 3).movedim(3, 1) for each in (kv, gate)
        )
        row = (kv.flatten(1, 2) * gate.flatten(1, 2).softmax(1)).sum(1, keepdim=True).to(rows.dtype)
        group = self._once(("group", rate), lambda: counts // rate)
        rotation = self._once(
            ("rotation", rate), lambda: rotation_of(*module.rotary_emb(row, group * rate, "compress"))
        )
        rows.scatter_(1, _along(group, rows), rotate_(module.kv_norm(row)[:, :, None], rotation)[:, :, 0])

    def _once(self, key: Any, compute: Callable[[], Tensor]) -> Tensor:
        """What the layers have in common, since each op is a launch."""
        if key not in self._shared:
            self._shared[key] = compute()
        return self._shared[key]

    def _place_in_ring(self, size: int) -> Tensor:
        return self._once(("place", size), lambda: self._counts % size)

    def _visible(self, rate: int) -> Tensor:
        """[B, 1]: the complete groups, with this token."""
        tokens = self._once(("visible", 1), lambda: self._counts + 1)
        return self._once(("visible", rate), lambda: tokens // rate)

    def _first(self, count: int) -> Tensor:
        return torch.arange(count, dtype=torch.int32, device=self._counts.device)

    def _listed(self, rows: Tensor, rate: int, offset: int = 0) -> Tensor:
        return (rows + offset).masked_fill(rows >= self._visible(rate)[..., None], -1)
