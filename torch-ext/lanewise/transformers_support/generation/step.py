"""The cache that a model sees during a decode step of ours. It holds no length on the host."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer

from ...functional.decoder import step_attention
from ...functional.tokenwise import takes_dtype
from ..lazy_mask import UNBOUNDED
from ..step_mask import NotReplayableError, Softmax, StepCache, StepMask
from .buffers import Buffers, Table
from .kv_buffer import window_of


class _Layer(DynamicLayer):
    def __init__(self, is_sliding: bool) -> None:
        super().__init__()
        self.is_sliding, self.is_initialized = is_sliding, True

    def get_seq_length(self) -> NoReturn:
        raise NotReplayableError("it reads the cache's length on the host")


class Step(Cache, StepCache):
    """`update` only notes the new keys and values. The attention kernel appends them."""

    def __init__(
        self, buffers: Buffers, table: Table, most_keys: int, fusions: dict[int, Any], counter: Tensor
    ) -> None:
        windows = [window_of(buffers.layers.get(i)) for i in range(len(table.places))]
        super().__init__(layers=[_Layer(window is not None) for window in windows])
        self._buffers, self._table, self._most_keys = buffers.held, table, most_keys
        self._noted: dict[tuple[int, int], tuple[Tensor, Tensor, int]] = {}  # By the tensors' ids.
        self._attended: set[tuple[int, int]] = set()
        self._advanced: list[int] = []
        self.fusions, self.counter = fusions, counter  # For the fused layers.

    def attention_mask(self, given: Any) -> Any:
        """What the model gets in place of `generate`'s."""
        return None if given is None else StepMask(self)

    def get_query_offset(self, layer_idx: int = 0) -> Any:
        return StepMask(self)

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return query_length, 0

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *_: Any, **__: Any) -> Any:
        self._noted[id(key_states), id(value_states)] = key_states, value_states, layer_idx
        return key_states, value_states

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: StepMask, softmax: Softmax) -> Tensor:
        """For a layer that runs its own code. Takes [B,H,S,D] and gives [B,S,H,D]."""
        if not takes_dtype(query):
            raise NotReplayableError(f"the step's kernel does not take {query.dtype} on {query.device.type}")
        pair = id(key), id(value)
        if pair not in self._noted:
            raise NotReplayableError("a layer attends to other keys than those that it caches")
        is_shared = pair in self._attended
        self._attended.add(pair)
        q, k, v = (each.transpose(1, 2) for each in (query, key, value))
        return self.append_and_attend(self._noted[pair][2], q, k, v, mask, softmax, is_shared=is_shared)

    def append_and_attend(
        self,
        index: int,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: StepMask,
        softmax: Softmax,
        *,
        is_shared: bool = False,
        **options: Any,
    ) -> Tensor:
        """`options` go to `step_attention`. A layer that shares keys writes the same bytes again."""
        buffer, (left, right) = self._buffers[index], mask.window or (UNBOUNDED, UNBOUNDED)
        if right != 0 or buffer.window not in (None, left + 1):
            raise NotReplayableError("its attention mask is neither causal nor the cache's sliding window")
        if not is_shared:
            self._advanced.append(index)
        if buffer.data.dtype == torch.float8_e4m3fn:
            options["k_descale"], options["v_descale"] = self._table.descales[index][:, None].expand(
                -1, len(q), -1
            )
        return step_attention(
            q, k, v, buffer.data, *self._where(index), self._most_keys, *softmax, left, **options
        )

    def advance_states(self, index: int) -> tuple[Tensor, ...]:
        """A delta net's two buffers, and where the kernel finds them. The caller must run one token."""
        self._advanced.append(index)
        return *self._buffers[index].data, *self._where(index)

    def _refuse_states(self, *_: Any, **__: Any) -> NoReturn:
        raise NotReplayableError("it has a recurrent layer that runs its own code")

    get_conv_state = get_recurrent_state = has_previous_state = update_conv_state = _refuse_states

    def check_every_layer_advanced(self) -> None:
        if sorted(self._advanced) != sorted(self._buffers):
            raise NotReplayableError("its layers do not each append to the cache once")

    def _where(self, index: int) -> tuple[Tensor, Tensor]:
        return self._table.places[index], self._table.lengths
