"""What is compared from step to step, to notice a change from outside.

A model may have thousands of tensors, so each property is read by one `map`, which runs no Python per tensor.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import attrgetter, eq
from typing import Any

from torch import Tensor

from . import checks, shards

Columns = list[list[Any]]  # One for each property, with an entry for each tensor.
Readings = list[Iterator[Any]]  # The same, not yet read.

_version, _shape, _dtype, _layout, _device = map(
    attrgetter, ("_version", "shape", "dtype", "layout", "device")
)


def kept(readings: Readings) -> Columns:
    return list(map(list, readings))


def match(columns: Columns, readings: Readings) -> bool:
    """For as many tensors. It holds one value at a time: a list of shapes sets off the garbage collector."""
    return all(all(map(eq, column, reading)) for column, reading in zip(columns, readings))


def _readings(tensors: Sequence[Tensor], *properties: Any) -> Readings:
    return [map(read, tensors) for read in properties]


def _local_parts(tensors: Sequence[Any]) -> Sequence[Any]:
    has_shards = any(map(shards.is_distributed_type, set(map(type, tensors))))
    return list(map(shards.local_part, tensors)) if has_shards else tensors


def versions(params: Sequence[Tensor]) -> list[Any]:
    """Each changes with every write in place, unless that goes through `.data`."""
    own, parts = list(map(_version, params)), _local_parts(params)
    if parts is params:
        return own
    # Neither counter ever falls, so their sum moves when either does.
    return [count + (part is not param and part._version) for count, param, part in zip(own, params, parts)]


def places(params: Sequence[Tensor]) -> Readings:
    return _readings(_local_parts(params), Tensor.data_ptr, _shape, Tensor.stride, _dtype)


def memories(params: Sequence[Tensor]) -> Readings:
    """A place alone can be freed, and handed out again with other values."""
    return [map(weakref.ref, map(Tensor.untyped_storage, _local_parts(params))), *places(params)]


def gradients(grads: Sequence[Tensor]) -> Readings:
    return _readings(grads, type, _layout, _dtype, _device, _shape)


def _addresses(values: Sequence[Any]) -> list[int | None]:
    types = set(map(type, values))
    if types == {Tensor}:
        return list(map(Tensor.data_ptr, values))
    if types == {type(None)}:
        return list(values)
    return [
        shards.local_part(value).data_ptr() if value is not None and isinstance(value, Tensor) else None
        for value in values
    ]


def states(entries: Sequence[Mapping[str, Any]]) -> Columns:
    """A plan holds the state's memory, so no other tensor can come to have these addresses."""
    return [_addresses([entry.get(key) for entry in entries]) for key in (*checks.MOMENTS, "master")]


def groups(param_groups: Iterable[Mapping[str, Any]]) -> list[Any]:
    return [(group["mode"], group["seed"]) for group in param_groups]
