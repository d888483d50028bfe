"""A cache layer's keys and values, as views of a buffer with room to spare."""

from __future__ import annotations

from typing import Any

from ..step_mask import NotReplayableError

_LEAST_ROOM = 128  # In tokens. A sliding layer never gets more.
_GROWTH = 8  # A full layer gets this share of its length as room.


def window_of(layer: Any) -> int | None:
    return layer.sliding_window if getattr(layer, "is_sliding", False) else None


class KvBuffer:
    def __init__(self, layer: Any, length: int) -> None:
        batch, heads, held, head_size = layer.keys.shape
        self._layer, self.window = layer, window_of(layer)
        self._capacity = held + (_LEAST_ROOM if self.window else max(_LEAST_ROOM, held // _GROWTH))
        self._first = length - held  # The position of the token at index 0.
        self.data = layer.keys.new_empty(2, batch, heads, self._capacity, head_size)
        self.place = self.data.data_ptr(), self._capacity, self._first
        self._keys, self._values = self.data
        old_keys, old_values = layer.keys, layer.values
        self._show(held, length)
        layer.keys.copy_(old_keys)
        layer.values.copy_(old_values)

    @staticmethod
    def form_of(layer: Any) -> tuple[Any, ...]:
        keys = layer.keys
        if not layer.is_initialized or keys.dim() != 4 or keys.shape != layer.values.shape:
            raise NotReplayableError("its layers do not all cache keys and values of one shape")
        return *keys.shape[:2], keys.shape[3], keys.dtype, keys.device, window_of(layer)

    def can_take(self, tokens: int, length: int) -> bool:
        return length + tokens - self._first <= self._capacity and self._is_shown(length)

    def commit(self, tokens: int, length: int) -> None:
        layer = self._layer
        held = layer.keys.shape[2] + tokens
        if self.window:
            layer.cumulative_length = length
            held = held if layer.record_past else min(held, self.window - 1)
        self._show(held, length)

    def release(self) -> None:
        layer = self._layer
        if layer.is_initialized:
            layer.keys, layer.values = layer.keys.clone(), layer.values.clone()

    def _show(self, held: int, length: int) -> None:
        start = length - self._first - held
        self._layer.keys = self._shown_keys = self._keys.narrow(2, start, held)
        self._layer.values = self._shown_values = self._values.narrow(2, start, held)

    def _is_shown(self, length: int) -> bool:
        """Whether the layer's tensors are still views of ours, as they are after a `crop`."""
        layer = self._layer
        if layer.keys is self._shown_keys and layer.values is self._shown_values:
            return True
        start = length - self._first - layer.keys.shape[2]
        return start >= 0 and all(
            theirs.data_ptr() == ours.data_ptr() + start * ours.stride(2) * ours.element_size()
            and theirs.stride() == ours.stride()
            for theirs, ours in ((layer.keys, self._keys), (layer.values, self._values))
        )
