"""Steps parameters that the kernel cannot reach, a chunk at a time through two pairs of pinned buffers.

    stream   down 0 | down 1 |      up 0 | down 2 |      up 1 | down 3 |
    CPU             | step 0      | step 1             | step 2

Every copy goes on the current stream. The CPU is slower than both directions together, so a second stream
would gain nothing. And once a chunk's gradients are down, the upload that last used its buffers is over.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .update import Update, run_on_host

CHUNK_ELEMENTS = 2**23


class Staged(NamedTuple):
    update: Update
    shadow: Tensor | None  # The parameter's value on the host, unless the update has a master.


class _Piece(NamedTuple):
    """The part of a parameter that is in one chunk. Every tensor is flat."""

    source: Staged
    span: slice
    grad: Tensor
    weights: Tensor  # The whole parameter, or a contiguous stand-in for it.
    offset: int  # In the chunk.


def _chunks(staged: Sequence[Staged]) -> Iterator[list[_Piece]]:
    chunk: list[_Piece] = []
    filled = 0
    for source in staged:
        param, grad = source.update.param, source.update.grad.reshape(-1)
        weights = param.view(-1) if param.is_contiguous() else param.new_empty(len(grad))
        start = 0
        while start < len(grad):
            stop = min(len(grad), start + CHUNK_ELEMENTS - filled)
            chunk.append(_Piece(source, slice(start, stop), grad[start:stop], weights, filled))
            filled, start = filled + stop - start, stop
            if filled == CHUNK_ELEMENTS:
                yield chunk
                chunk, filled = [], 0
    if chunk:
        yield chunk


def _host_buffer(size: int, pinned: bool) -> Tensor:
    try:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=pinned)
    except RuntimeError:  # Pageable memory is as right, but its copies do not overlap the step.
        return torch.empty(size, dtype=torch.uint8, device="cpu")


class _Slot:
    """One chunk's buffers. They come from torch's cache of pinned memory, and go back to it."""

    def __init__(self, elements: int, width: int, device: torch.device) -> None:
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._width = width
        self._grads, self._weights = (_host_buffer(elements * width, device.type == "cuda") for _ in range(2))
        self._pieces: list[_Piece] = []

    def _place(self, buffer: Tensor, piece: _Piece, dtype: torch.dtype) -> Tensor:
        start = piece.offset * self._width
        return buffer[start : start + len(piece.grad) * dtype.itemsize].view(dtype)

    def download(self, pieces: list[_Piece]) -> None:
        self._pieces = pieces
        for piece in pieces:
            self._place(self._grads, piece, piece.grad.dtype).copy_(piece.grad, non_blocking=True)
        self._downloaded = None if self._stream is None else self._stream.record_event()

    def _host_update(self, piece: _Piece) -> Update:
        update, shadow = piece.source

        def part(tensor: Tensor) -> Tensor:
            return tensor.view(-1)[piece.span]

        return update._replace(
            param=self._place(self._weights, piece, update.param.dtype) if shadow is None else part(shadow),
            grad=self._place(self._grads, piece, piece.grad.dtype),
            exp_avg=part(update.exp_avg),
            exp_avg_sq=part(update.exp_avg_sq),
            master=None if update.master is None else part(update.master),
            first_element=update.first_element + piece.span.start,
        )

    def step_and_upload(self) -> None:
        pieces, self._pieces = self._pieces, []
        updates = [self._host_update(piece) for piece in pieces]
        if pieces and self._downloaded is not None:
            self._downloaded.synchronize()
        run_on_host(updates)
        for piece, update in zip(pieces, updates):
            param, stepped = piece.source.update.param, update.param
            if update.master is None:
                stepped = self._place(self._weights, piece, param.dtype).copy_(stepped)
            piece.weights[piece.span].copy_(stepped, non_blocking=True)
            if piece.span.stop == param.numel() and not param.is_contiguous():
                param.copy_(piece.weights.view(param.shape))


def run_staged(staged: Sequence[Staged], device: torch.device) -> None:
    """The parameters are all on `device`. Their new values are there on return, for every stream."""
    elements = min(CHUNK_ELEMENTS, sum(update.param.numel() for update, _ in staged))
    width = max(max(update.param.itemsize, update.grad.itemsize) for update, _ in staged)
    ahead, behind = _Slot(elements, width, device), _Slot(elements, width, device)
    for chunk in _chunks(staged):
        ahead.download(chunk)
        behind.step_and_upload()
        ahead, behind = behind, ahead
    behind.step_and_upload()
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
