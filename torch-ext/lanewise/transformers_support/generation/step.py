"""The cache that a model sees during a decode step of ours. It holds no length on the host."""

from __future__ import annotations

from typing import Any, NoReturn

from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer

from ...functional.decoder import step_attention
from ..lazy_mask import UNBOUNDED
from ..step_mask import NotReplayableError, Softmax, StepMask
from .kv_buffers import KvBuffers, Table

_NO_NORMS, _NO_ANGLES = (None, None, 0.0, 0.0), (None, None)


class _Layer(DynamicLayer):
    def __init__(self, is_sliding: bool) -> None:
        super().__init__()
        self.is_sliding, self.is_initialized = is_sliding, True

    def get_seq_length(self) -> NoReturn:
        raise NotReplayableError("it reads the cache's length on the host")


class Step(Cache):
    """`update` only notes the new keys and values. The attention kernel appends them."""

    def __init__(
        self, buffers: KvBuffers, table: Table, most_keys: int, fusions: dict[int, Any], counter: Tensor
    ) -> None:
        super().__init__(layers=[_Layer(window is not None) for window in buffers.windows])
        self._buffers, self._windows, self._table = buffers.data(), buffers.windows, table
        self._most_keys = most_keys
        self._noted: tuple[Any, ...] = (None, None, None)
        self._appended: list[int] = []
        self.fusions, self.counter = fusions, counter  # For the fused layers.

    def get_query_offset(self, layer_idx: int = 0) -> Any:
        return StepMask(self)

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return query_length, 0

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *_: Any, **__: Any) -> Any:
        self._noted = key_states, value_states, layer_idx
        return key_states, value_states

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: StepMask, softmax: Softmax) -> Tensor:
        """For a layer that runs its own code. Takes [B,H,S,D] and gives [B,S,H,D]."""
        noted_key, noted_value, index = self._noted
        if key is not noted_key or value is not noted_value:
            raise NotReplayableError("a layer attends to other keys than those that it caches")
        q, k, v = (each.transpose(1, 2) for each in (query, key, value))
        return self.append_and_attend(index, q, k, v, mask, softmax)

    def append_and_attend(
        self,
        index: int,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: StepMask,
        softmax: Softmax,
        norms: tuple[Any, ...] = _NO_NORMS,
        angles: tuple[Any, ...] = _NO_ANGLES,
    ) -> Tensor:
        left, right = mask.window or (UNBOUNDED, UNBOUNDED)
        if right != 0 or self._windows[index] not in (None, left + 1):
            raise NotReplayableError("its attention mask is neither causal nor the cache's sliding window")
        self._appended.append(index)
        cache = self._buffers[index], self._table.places[index], self._table.lengths, self._most_keys
        return step_attention(q, k, v, *cache, *softmax, left, *norms, *angles)

    def check_every_layer_appended(self) -> None:
        if sorted(self._appended) != list(range(len(self._buffers))):
            raise NotReplayableError("its layers do not each append to the cache once")
