"""How a benchmark row is described."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import ModuleType

import torch

from .results import Kernel

Call = Callable[[], torch.Tensor]


@dataclass
class Contender:
    """One op call, which the harness times and checks."""

    name: str
    # One call for each copy of the data, to be timed in rotation. The first call's result is checked.
    prepare: Callable[[], Sequence[Call]]
    setting: str = ""  # A peer may enter with several settings. Its best one counts.
    # Brings a result into the reference's layout, off the clock.
    finish: Callable[[torch.Tensor], torch.Tensor] = lambda result: result
    tolerance: float = 0.03  # A few bf16 roundings. A dropped block or key is far above it.


@dataclass
class Outcome:
    microseconds: float
    error: float | None = None  # None if it has no result to check.
    figures: dict[str, float] = field(default_factory=dict)  # "read_bytes" also sets the row's limit.
    graphed: bool = False


@dataclass
class Trial:
    """A contender that is more than a call to replay, such as a generation. It calls `timing` itself."""

    name: str
    run: Callable[[], Outcome]
    setting: str = ""
    tolerance: float = 0.03


@dataclass
class Workload:
    ours: Contender | Trial
    peers: Sequence[Contender | Trial]
    reference: Call | None = None  # For contenders: the first call's result, in plain f32 torch.
    read_bytes: int = 0  # What one call cannot avoid reading.
    flops: float = 0
    streamed_bytes: int = 0  # Reads plus writes, for an op that updates memory in place.
    kernels: Callable[[], list[Kernel]] | None = None  # Profiles ours.


@dataclass
class Row:
    name: str
    build: Callable[[ModuleType, torch.device], Workload]
    on_host: bool = False  # Runs on the CPU, whichever device was asked for.
    profiled: bool = False  # Its workload has `kernels`.
