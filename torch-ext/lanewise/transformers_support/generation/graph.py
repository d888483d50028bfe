"""Captures a function of static tensors as a CUDA or HIP graph, if a replay would do all that it does."""

from __future__ import annotations

import contextlib
import gc
import threading
from collections.abc import Iterator
from typing import Any, Callable

import torch
from torch import Tensor

from ..step_mask import NotReplayableError
from .audit import Audit

capturing = threading.RLock()

_TOLERANCE = 2**-6  # Of the largest logit. Our kernels repeat their bits, but a model's own may not.


class Graph:
    def __init__(self, run: Callable[[], Tensor], stream: torch.cuda.Stream, sibling: Graph | None) -> None:
        """It shares the memory of `sibling`. torch cannot reuse a pool once its last graph is gone."""
        self._graph: torch.cuda.CUDAGraph = torch.cuda.CUDAGraph()
        current = torch.cuda.current_stream(stream.device)
        stream.wait_stream(current)
        try:
            with capturing, torch.cuda.stream(stream):
                with Audit():
                    expected = run()  # On this stream, because hipBLASLt must be warmed up on it.
                with _capture(self._graph, sibling._graph.pool() if sibling else None):
                    self._output = run()
        finally:
            current.wait_stream(stream)
        self._output.fill_(torch.nan)
        bound = _TOLERANCE * expected.nan_to_num(0, 0, 0).abs().max().item()
        if not torch.allclose(self.replay(), expected, rtol=0, atol=bound, equal_nan=True):
            raise NotReplayableError(
                "the first replay differed from a direct run; the driver's graphs are faulty"
            )

    def replay(self) -> Tensor:
        """The result lasts until the next replay of this graph or a sibling."""
        self._graph.replay()
        return self._output


@contextlib.contextmanager
def _capture(graph: torch.cuda.CUDAGraph, pool: Any) -> Iterator[None]:
    """`torch.cuda.graph` would also wait for the whole device, and empty the allocator's cache."""
    with contextlib.ExitStack() as stack:
        if gc.isenabled():  # Collecting another graph would break the capture.
            gc.disable()
            stack.callback(gc.enable)
        # It makes tensors for the random generator, which every later capture in the process writes to.
        with torch.inference_mode(False):
            graph.capture_begin(pool, capture_error_mode="thread_local")
        stack.callback(graph.capture_end)
        yield
