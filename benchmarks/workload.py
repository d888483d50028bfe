"""How a benchmark row is described."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType

import torch

Call = Callable[[], torch.Tensor]


@dataclass
class Contender:
    name: str
    # One call for each copy of the data, to be timed in rotation. The first call's result is checked.
    prepare: Callable[[], Sequence[Call]]
    setting: str = ""  # A peer may enter with several settings. Its best one counts.
    # Brings a result into the reference's layout, off the clock.
    finish: Callable[[torch.Tensor], torch.Tensor] = lambda result: result
    tolerance: float = 0.03  # A few bf16 roundings. A dropped block or key is far above it.


@dataclass
class Workload:
    ours: Contender
    peers: Sequence[Contender]
    reference: Call  # The first call's result, in plain f32 torch.
    read_bytes: int = 0  # What one call cannot avoid reading.
    flops: float = 0
    streamed_bytes: int = 0  # Reads plus writes, for an op that updates memory in place.


@dataclass
class Row:
    name: str
    build: Callable[[ModuleType, torch.device], Workload]
    on_host: bool = False  # Runs on the CPU, whichever device was asked for.
