"""Cuts parameters into chunks of a fixed size. Small tensors share a chunk."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Union

from .update import Run

# Larger chunks lengthen the first download and last upload, which overlap nothing. Smaller add barriers.
CHUNK_ELEMENTS = 2**22

Index = tuple[Union[int, slice], ...]


class Segment(NamedTuple):
    """`param[place]`, which is `size` elements of the flattened parameter, from `first` on."""

    run: Run
    place: Index
    first: int
    size: int


def is_small(elements: int) -> bool:
    """Whether a tensor of this size is concatenated with others on its device, to share a call."""
    return elements <= CHUNK_ELEMENTS // 8


def _cut(shape: Sequence[int], first: int, room: int) -> tuple[Index, int]:
    """The index and size of the most rows from element `first` that fit `room`. Rows suit any strides."""
    size, row = math.prod(shape), math.prod(shape[1:])
    if first == 0 and size <= room:
        return (), size
    number, within = divmod(first, row)
    if is_small(row):
        rows = min(room, size - first) // row
        return (slice(number, number + rows),), rows * row
    place, size = _cut(shape[1:], within, room)
    return (number, *place), size


def places(shape: Sequence[int]) -> Iterator[Index]:
    """Cuts one tensor into segments that each fit a chunk."""
    first = 0
    while first < math.prod(shape):
        place, size = _cut(shape, first, CHUNK_ELEMENTS)
        first += size
        yield place


def filled(runs: Sequence[Run]) -> list[list[Segment]]:
    """Every chunk but the last is full, to within a small row."""
    chunks: list[list[Segment]] = []
    room = 0
    for run in runs:
        first = 0
        while first < run.exp_avg.numel():
            place, size = _cut(run.exp_avg.shape, first, room)
            if size:
                chunks[-1].append(Segment(run, place, first, size))
                first, room = first + size, room - size
            else:
                chunks.append([])
                room = CHUNK_ELEMENTS
    return chunks


def transfers(chunk: Sequence[Segment]) -> list[list[Segment]]:
    """Groups segments into copies: the small ones together, and each of the others alone."""
    small = [segment for segment in chunk if is_small(segment.size)]
    return [[segment] for segment in chunk if not is_small(segment.size)] + ([small] if small else [])
