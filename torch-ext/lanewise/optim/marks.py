"""What is compared from step to step, to notice a change from outside.

A model may have thousands of tensors, so no comparison runs Python for each: it is a `map`, or native.
"""

from __future__ import annotations

import weakref
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import repeat
from operator import attrgetter, is_
from typing import Any, NamedTuple

from torch import Tensor

from . import checks, shards
from .held import Held

_version = attrgetter("_version")


def are_same(these: Collection[Any], those: Collection[Any]) -> bool:
    return len(these) == len(those) and all(map(is_, these, those))


def versions(params: Sequence[Tensor], parts: Sequence[Tensor]) -> list[Any]:
    """Each changes with every write in place, unless that goes through `.data`. `parts` are local."""
    own = list(map(_version, params))
    if parts is params:
        return own
    # Neither counter ever falls, so their sum moves when either does.
    return [count + (part is not param and part._version) for count, param, part in zip(own, params, parts)]


def storages(parts: Sequence[Tensor]) -> list[Any]:
    """An address alone can be freed, and handed out again with other values."""
    return list(map(weakref.ref, map(Tensor.untyped_storage, parts)))


def view(part: Tensor) -> tuple[Any, ...]:
    """Which of its storage it covers, and how."""
    return part.data_ptr(), part.shape, part.stride(), part.dtype


class Stamp(NamedTuple):
    """Changes whenever one parameter does, unless it is written through `.data`."""

    version: Any
    storage: Any
    view: tuple[Any, ...]

    @classmethod
    def of(cls, param: Tensor) -> Stamp:
        part = shards.local_part(param)
        return cls(versions([param], [part])[0], storages([part])[0], view(part))


class State:
    """The optimizer's state, as a plan found it and as its steps leave it."""

    def __init__(self, state: Mapping[Tensor, dict[str, Any]], params: Sequence[Tensor]) -> None:
        self._keys, self._values = list(state), list(state.values())
        self._entries = [state[param] for param in params]
        self._has_shards = any(map(shards.is_distributed, self._column("exp_avg")))
        self._tensors = {key: list(self._parts(key)) for key in (*checks.MOMENTS, "master")}
        self._steps = list(self._column("step"))
        self._held = Held([part for parts in self._tensors.values() for part in parts if part is not None])
        self._addresses = self._held.addresses()

    def _column(self, key: str) -> Iterator[Any]:
        return map(dict.get, self._entries, repeat(key))

    def _parts(self, key: str) -> Iterator[Any]:
        return map(shards.local_part, self._column(key)) if self._has_shards else self._column(key)

    def is_still(self, state: Mapping[Tensor, dict[str, Any]]) -> bool:
        return (
            are_same(state, self._keys)  # To look up a tensor would run Python.
            and are_same(state.values(), self._values)
            and all(map(is_, self._column("step"), self._steps))
            and all(all(map(is_, self._parts(key), parts)) for key, parts in self._tensors.items())
            and self._held.addresses() == self._addresses
        )

    def count_step(self) -> None:
        self._steps = [step + 1 for step in self._steps]
        for entry, step in zip(self._entries, self._steps):
            entry["step"] = step
