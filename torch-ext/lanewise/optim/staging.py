"""Steps parameters that the kernel cannot reach, a chunk at a time through three pinned buffers.

    stream   down 0 | down 1 down 2 | up 0 down 3 | up 1 down 4 |
    CPU             | step 0        | step 1      | step 2      |

The step writes the new weights over the gradients that it has just read, which are still in its cache. Every
copy goes on the current stream, so a chunk's upload is over before the next download into its buffer begins.
The CPU is slower than both directions together, so a second stream would gain nothing. Starting the
copies takes host time too, so a thread of its own does that while the step runs.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, Union

import torch
from torch import Tensor
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

from .threads import sparing_a_cpu
from .update import Inputs, Run, batches_of, run_on_host

# Nothing hides the first download or the last upload, and each chunk costs the threads a barrier.
CHUNK_ELEMENTS = 2**22
BUFFERS = 3  # With two, the CPU waits whenever a copy is late.

Index = tuple[Union[int, slice], ...]


class _Piece(NamedTuple):
    """`param[place]`, which is the elements `span` of the flattened parameter."""

    run: Run
    place: Index
    span: slice

    @property
    def size(self) -> int:
        return self.span.stop - self.span.start


def _parts(shape: Sequence[int], first: int = 0) -> Iterator[tuple[Index, slice]]:
    """Cuts a tensor between rows, which works for any strides, into parts that each fit a chunk."""
    size = math.prod(shape)
    if size <= CHUNK_ELEMENTS:
        yield (), slice(first, first + size)
        return
    row = size // shape[0]
    if row > CHUNK_ELEMENTS:
        for number in range(shape[0]):
            yield from (((number, *index), span) for index, span in _parts(shape[1:], first + number * row))
        return
    rows = CHUNK_ELEMENTS // row
    for start in range(0, shape[0], rows):
        stop = min(start + rows, shape[0])
        yield (slice(start, stop),), slice(first + start * row, first + stop * row)


def _filled(runs: Sequence[Run]) -> list[list[_Piece]]:
    chunks: list[list[_Piece]] = []
    room = 0
    for run in runs:
        for index, span in _parts(run.exp_avg.shape):
            piece = _Piece(run, index, span)
            if piece.size > room:
                chunks.append([])
                room = CHUNK_ELEMENTS
            chunks[-1].append(piece)
            room -= piece.size
    return chunks


def _host_buffer(size: int, pinned: bool) -> Tensor:
    try:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=pinned)
    except RuntimeError:  # Pageable memory is as right, but its copies do not overlap the step.
        return torch.empty(size, dtype=torch.uint8, device="cpu")


class _Layout(NamedTuple):
    """Where a chunk lies in its buffer."""

    size: int
    param_dtype: torch.dtype
    grad_dtype: torch.dtype

    @property
    def weights_start(self) -> int:
        """Weights can take the place only of gradients that are as wide."""
        if self.param_dtype.itemsize == self.grad_dtype.itemsize:
            return 0
        return math.ceil(self.size * self.grad_dtype.itemsize / 64) * 64

    @property
    def end(self) -> int:
        return self.weights_start + self.size * self.param_dtype.itemsize


class _Chunk:
    """Pieces of one pair of dtypes. They are joined on their device, and cross in one copy each way."""

    def __init__(self, pieces: Sequence[_Piece], layout: _Layout, buffer: Tensor) -> None:
        self._places = [(piece.run.number, piece.place) for piece in pieces]
        self._grads = buffer[: layout.size * layout.grad_dtype.itemsize].view(layout.grad_dtype)
        self._weights = buffer[layout.weights_start : layout.end].view(layout.param_dtype)
        sizes = [piece.size for piece in pieces]
        runs = [_host_run(piece, upload) for piece, upload in zip(pieces, self._weights.split(sizes))]
        self.batches = batches_of(runs, grads=self._grads.split(sizes))

    def _pieces_of(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [tensors[number][index] if index else tensors[number] for number, index in self._places]

    def download(self, inputs: Inputs) -> None:
        self._grads.copy_(_flatten_dense_tensors(self._pieces_of(inputs.grads.tensors)), non_blocking=True)

    def upload(self, inputs: Inputs) -> None:
        targets = self._pieces_of(inputs.params)
        if len(targets) == 1:
            targets[0].copy_(self._weights.view(targets[0].shape), non_blocking=True)
        else:
            joined = self._weights.to(targets[0].device, non_blocking=True)
            torch._foreach_copy_(targets, _unflatten_dense_tensors(joined, targets))


def _host_run(piece: _Piece, upload: Tensor) -> Run:
    def part(tensor: Tensor) -> Tensor:
        return tensor.view(-1)[piece.span]

    run = piece.run
    return run._replace(
        weights=upload if run.weights is None else part(run.weights),
        master=None if run.master is None else part(run.master),
        upload=None if run.weights is None else upload,
        exp_avg=part(run.exp_avg),
        exp_avg_sq=part(run.exp_avg_sq),
        first_element=run.first_element + piece.span.start,
    )


class Pipeline:
    """The chunks of one device's parameters. Each run has either a master or a shadow as its `weights`."""

    def __init__(self, runs: Sequence[Run], params: Sequence[Tensor], grads: Sequence[Tensor]) -> None:
        self._device = params[runs[0].number].device
        kinds: dict[tuple[torch.dtype, torch.dtype], list[Run]] = {}
        for run in runs:
            kinds.setdefault((params[run.number].dtype, grads[run.number].dtype), []).append(run)
        chunks = [
            (pieces, _Layout(sum(piece.size for piece in pieces), *dtypes))
            for dtypes, alike in kinds.items()
            for pieces in _filled(alike)
        ]
        size = max(layout.end for _, layout in chunks)
        buffers = [_host_buffer(size, self._device.type == "cuda") for _ in chunks[:BUFFERS]]
        self._chunks = [_Chunk(*chunk, buffers[index % BUFFERS]) for index, chunk in enumerate(chunks)]

    def step(self, inputs: Inputs) -> None:
        """The new weights are there on return, for every stream."""
        stream = torch.cuda.current_stream(self._device) if self._device.type == "cuda" else None

        def join_stream() -> None:
            torch.set_grad_enabled(False)
            if stream is not None:
                torch.cuda.set_stream(stream)

        def carry(done: Sequence[_Chunk], coming: Sequence[_Chunk]) -> torch.cuda.Event | None:
            for chunk in done:
                chunk.upload(inputs)
            for chunk in coming:
                chunk.download(inputs)
            return None if stream is None else stream.record_event()

        chunks = self._chunks
        try:
            with sparing_a_cpu(), ThreadPoolExecutor(1, initializer=join_stream) as courier:
                trips = [courier.submit(carry, [], [chunk]) for chunk in chunks[: BUFFERS - 1]]
                for index, chunk in enumerate(chunks):
                    if (arrival := trips[index].result()) is not None:
                        arrival.synchronize()
                    # Woken before that wait, the courier would take the GIL and hold up the step.
                    done, coming = chunks[index - 1 : index], chunks[index + BUFFERS - 1 : index + BUFFERS]
                    trips.append(courier.submit(carry, done, coming))
                    run_on_host(chunk.batches, inputs)
                trips.append(courier.submit(carry, chunks[-1:], []))
                for trip in trips:
                    trip.result()
        finally:
            if stream is not None:
                stream.synchronize()
