"""Steps GPU or strided parameters, a chunk at a time through three pinned buffers.

    stream   down 0 | down 1 down 2 | up 0 down 3 | up 1 down 4 |
    CPU             | step 0        | step 1      | step 2      |

The step writes the new weights over the gradients that it has just read, which are still in its cache. Every
copy goes on the current stream, so a chunk's upload is over before the next download into its buffer begins.
The CPU is slower than both directions together, so a second stream would gain nothing. Starting the
copies takes host time too, so a thread of its own does that while the step runs.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

from .chunks import Segment, filled, transfers
from .copies import Checksums, HostCopy
from .update import Batch, Run, Settings

BUFFERS = 3  # With two, the CPU waits whenever a copy is late.


def _host_buffer(size: int, pinned: bool) -> Tensor:
    try:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=pinned)
    except RuntimeError:  # Pageable memory works too, but its copies do not overlap the step.
        return torch.empty(size, dtype=torch.uint8, device="cpu")


class _Layout(NamedTuple):
    """Where a chunk lies in its buffer."""

    size: int
    param_dtype: torch.dtype
    grad_dtype: torch.dtype

    @property
    def weights_start(self) -> int:
        """New weights overwrite the gradients if their element sizes match, and follow them if not."""
        if self.param_dtype.itemsize == self.grad_dtype.itemsize:
            return 0
        return math.ceil(self.size * self.grad_dtype.itemsize / 64) * 64

    @property
    def end(self) -> int:
        return self.weights_start + self.size * self.param_dtype.itemsize


class _Transfer:
    """Segments that share one copy in each direction. Several are first concatenated on their device."""

    def __init__(self, segments: Sequence[Segment], grads: Tensor, weights: Tensor) -> None:
        self._places = [(segment.run.number, segment.place) for segment in segments]
        self._grads, self._weights = grads, weights

    def _segments_of(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [tensors[number][index] if index else tensors[number] for number, index in self._places]

    def download(self, grads: Sequence[Tensor]) -> None:
        self._grads.copy_(_flatten_dense_tensors(self._segments_of(grads)), non_blocking=True)

    def upload(self, params: Sequence[Tensor]) -> None:
        targets = self._segments_of(params)
        if len(targets) == 1:
            targets[0].copy_(self._weights.view(targets[0].shape), non_blocking=True)
        else:
            joined = self._weights.to(targets[0].device, non_blocking=True)
            torch._foreach_copy_(targets, _unflatten_dense_tensors(joined, targets))


class _Chunk:
    """Segments of one pair of dtypes, which share a buffer and a step."""

    def __init__(self, segments: Sequence[Segment], layout: _Layout, buffer: Tensor) -> None:
        grads = buffer[: layout.size * layout.grad_dtype.itemsize].view(layout.grad_dtype)
        weights = buffer[layout.weights_start : layout.end].view(layout.param_dtype)
        grouped = transfers(segments)
        totals = [sum(segment.size for segment in transfer) for transfer in grouped]
        self.transfers = list(map(_Transfer, grouped, grads.split(totals), weights.split(totals)))

        in_order = [segment for transfer in grouped for segment in transfer]
        sizes = [segment.size for segment in in_order]
        self._batch, self._grads = Batch(list(map(_host_run, in_order, weights.split(sizes)))), [grads]

    def step(self, settings: Settings) -> None:
        self._batch.step(self._grads, settings)


def _host_run(segment: Segment, upload: Tensor) -> Run:
    def part(tensor: Tensor) -> Tensor:
        return tensor.view(-1).narrow(0, segment.first, segment.size)

    run = segment.run
    return run._replace(
        weights=None if run.weights is None else part(run.weights),
        master=None if run.master is None else part(run.master),
        upload=upload,
        exp_avg=part(run.exp_avg),
        exp_avg_sq=part(run.exp_avg_sq),
        first_element=run.first_element + segment.first,
    )


class Pipeline:
    """The chunks of one device's parameters. Each run steps a host copy, which is a master or a shadow."""

    def __init__(
        self,
        runs: Sequence[Run],
        copies: Sequence[HostCopy],
        params: Sequence[Tensor],
        grads: Sequence[Tensor],
    ) -> None:
        self._device = params[runs[0].number].device
        self._numbers, self._copies = [run.number for run in runs], copies
        self._checksums = Checksums([params[number] for number in self._numbers])
        kinds: dict[tuple[torch.dtype, torch.dtype], list[Run]] = {}
        for run in runs:
            kinds.setdefault((params[run.number].dtype, grads[run.number].dtype), []).append(run)
        chunks = [
            (segments, _Layout(sum(segment.size for segment in segments), *dtypes))
            for dtypes, alike in kinds.items()
            for segments in filled(alike)
        ]
        self._size = size = max(layout.end for _, layout in chunks)
        buffers = [_host_buffer(size, self._device.type == "cuda") for _ in chunks[:BUFFERS]]
        self._chunks = [_Chunk(*chunk, buffers[index % BUFFERS]) for index, chunk in enumerate(chunks)]

    def prepare(self, params: Sequence[Tensor]) -> None:
        """Refreshes the host copies of weights that other code has written to."""
        for number, copy, checksum in zip(self._numbers, self._copies, self._checksums()):
            expected, copy.checksum = copy.checksum, None  # Until the step's end, in case it fails.
            if checksum != expected:
                copy.read(params[number])
        # Joining strided segments takes up to this much. The allocator keeps it, so no step fails halfway.
        torch.empty(2 * self._size, dtype=torch.uint8, device=self._device)

    def step(self, params: Sequence[Tensor], grads: Sequence[Tensor], settings: Settings) -> None:
        """On return, the new weights are visible to every stream."""
        stream = torch.cuda.current_stream(self._device) if self._device.type == "cuda" else None

        def join_stream() -> None:
            torch.set_grad_enabled(False)
            if stream is not None:
                torch.cuda.set_stream(stream)

        def issue_copies(done: Sequence[_Chunk], coming: Sequence[_Chunk]) -> torch.cuda.Event | None:
            for chunk in done:
                for transfer in chunk.transfers:
                    transfer.upload(params)
            for chunk in coming:
                for transfer in chunk.transfers:
                    transfer.download(grads)
            return None if stream is None else stream.record_event()

        chunks = self._chunks
        try:
            with ThreadPoolExecutor(1, initializer=join_stream) as copy_thread:
                issued = [copy_thread.submit(issue_copies, [], [chunk]) for chunk in chunks[: BUFFERS - 1]]
                for index, chunk in enumerate(chunks):
                    if (arrival := issued[index].result()) is not None:
                        arrival.synchronize()
                    # Submit only after that wait, or the copy thread would take the GIL and delay the step.
                    done, coming = chunks[index - 1 : index], chunks[index + BUFFERS - 1 : index + BUFFERS]
                    issued.append(copy_thread.submit(issue_copies, done, coming))
                    chunk.step(settings)
                issued.append(copy_thread.submit(issue_copies, chunks[-1:], []))
                for future in issued:
                    future.result()
        finally:
            if stream is not None:
                stream.synchronize()
        for copy, checksum in zip(self._copies, self._checksums()):
            copy.checksum = checksum
