"""A model's graphs, between calls. Nothing here refers to the model or to a cache."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple

import torch
from torch import Tensor

from .buffers import Table
from .graph import Graph
from .obstacles import obstacle_in_model

STORE = "_lanewise_graphs"  # The model's attribute.
_MOST_GRAPHS = 32


class Captured(NamedTuple):
    inputs: list[Tensor]
    graph: Graph | None  # None on the CPU, which runs the step anew each time.
    output_type: type


class Graphs:
    """What stays valid while the model's fingerprint does."""

    def __init__(self, model: Any, fingerprint: list[Any], earlier: Graphs | None) -> None:
        self.fingerprint, self.obstacle = fingerprint, obstacle_in_model(model)
        self.device: torch.device = model.device
        self.captured: dict[Any, Captured | str] = {}  # A string says why a capture failed.
        self.tables: dict[tuple[int, int], Table] = {}
        self.fusions: dict[int, Any] = {}
        self.counter = torch.zeros(1, dtype=torch.int32, device=self.device)
        self.arena = torch.empty(0, dtype=torch.uint8, device=self.device)  # For `PinnedBuffers`.
        self.stream: Any = None
        self.last_use: Any = None
        if self.device.type == "cuda":
            # torch keeps a BLAS workspace and freed memory for each stream, so take no more than we must.
            if earlier and earlier.device == self.device:
                self.stream = earlier.stream
            else:
                self.stream = torch.cuda.Stream(self.device)
            self.last_use = torch.cuda.Event()

    def capture(self, run: Callable[[], Tensor]) -> Graph:
        siblings = (each.graph for each in self.captured.values() if isinstance(each, Captured))
        return Graph(run, self.stream, next(siblings, None))


class Store:
    """A call takes a set of graphs out, so threads never share one. A copy of the store is empty."""

    def __init__(self) -> None:
        self._idle: list[Graphs] = []
        self.why_not: str | None = None  # Of the latest call.

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, ()

    def take(self, model: Any, fingerprint: list[Any]) -> Graphs:
        try:
            graphs = self._idle.pop()
        except IndexError:
            return Graphs(model, fingerprint, None)
        if graphs.last_use:
            graphs.last_use.synchronize()  # Its last step may be on another stream.
        is_valid = graphs.fingerprint == fingerprint and len(graphs.captured) <= _MOST_GRAPHS
        return graphs if is_valid else Graphs(model, fingerprint, graphs)

    def give_back(self, graphs: Graphs) -> None:
        if graphs.last_use:
            graphs.last_use.record(torch.cuda.current_stream(graphs.device))
        self._idle.append(graphs)
