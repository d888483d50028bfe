"""A cache layer's convolution and recurrent states, as views of a buffer with two slots.

A step reads the slot that the parity of the length names, and writes the other. So it can be run again while
it is captured, or be dropped if the text has ended, just as one that appends keys can.
"""

from __future__ import annotations

from typing import Any

import torch

from ..cached_states import set_count
from ..step_mask import NotReplayableError


class StateBuffer:
    def __init__(self, layer: Any, length: int) -> None:
        self._layer, self._states = layer, (layer.conv_states, layer.recurrent_states)
        self.data = [each[0].new_empty(2, *each[0].shape) for each in self._states]
        self.place = *(each.data_ptr() for each in self.data), 0
        self._slots = list(zip(*self.data))
        for slot, states in zip(self._slots[length % 2], self._states):
            slot.copy_(states[0])
        # On the host for now, since each layer's count would cost a launch for each token.
        self._count = torch.tensor(length, device="cpu")
        set_count(layer, self._count)
        self.commit(0, length)

    @staticmethod
    def form_of(layer: Any) -> tuple[Any, ...]:
        states = [*layer.conv_states.values(), *layer.recurrent_states.values()]
        if len(states) != 2 or any(each is None for each in states) or not layer.has_previous_state[0]:
            raise NotReplayableError("its cache has other states than a delta net's")
        if layer.record_past:
            raise NotReplayableError("its cache records past states, to check drafts")
        return tuple((each.shape, each.dtype, each.device) for each in states)

    def can_take(self, tokens: int, length: int) -> bool:
        conv, recurrent = self._slots[length % 2]
        return self._states[0][0] is conv and self._states[1][0] is recurrent

    def commit(self, tokens: int, length: int) -> None:
        self._states[0][0], self._states[1][0] = self._slots[length % 2]
        self._count.fill_(length)

    def release(self) -> None:
        for states in self._states:
            states[0] = states[0].clone()
        count = torch.full((), int(self._count), device=self.data[0].device)
        set_count(self._layer, count)
