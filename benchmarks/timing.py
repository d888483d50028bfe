"""Every clock that the benchmarks read, and the rotation that keeps a timed call's data out of the caches."""

from __future__ import annotations

import itertools
import math
import statistics
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from . import machine
from .workload import Call

_SAMPLES = 11
_HOST_SECONDS = 0.5
_WARM_SECONDS = 0.02  # Lets the clocks rise after a compile.
_GRAPH_SECONDS = 0.004  # Long enough to hide the gap between two replays.
_LAUNCH_SAMPLES = 41
_LAUNCHES = 50  # Far fewer than the driver queues, so none waits for the device.


@dataclass
class Timed:
    microseconds: float
    result: torch.Tensor  # Of the first call, from the last timed lap.
    graphed: bool = False


def cold_bytes(device: torch.device) -> int:
    """How much must be read between two uses of a byte for it to have left every cache."""
    # The floor is four times a 7900 XTX's Infinity Cache, which the driver does not report.
    return max(4 * machine.cache_bytes(device), 384 * 2**20)


def copy_count(size: int, device: torch.device) -> int:
    return max(2, math.ceil(cold_bytes(device) / size))


def rotation(*tensors: torch.Tensor) -> list[tuple[torch.Tensor, ...]]:
    """The tensors, then enough clones of them that each set is cold when its turn comes."""
    count = copy_count(sum(tensor.nbytes for tensor in tensors), tensors[0].device)
    return [tensors] + [tuple(tensor.clone() for tensor in tensors) for _ in range(count - 1)]


def wall_seconds(call: Callable[[], object], device: torch.device, wait: bool = True) -> float:
    """From an idle device until the call returns, or with `wait` until its work has ended too."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    call()
    if wait:
        synchronize()
    return time.perf_counter() - start


def queued_seconds(call: Callable[[], object], device: torch.device, samples: int) -> float:
    """The median of calls that are queued back to back."""
    if device.type != "cuda":
        return statistics.median(wall_seconds(call, device) for _ in range(samples))
    events = [torch.cuda.Event(enable_timing=True) for _ in range(samples + 1)]
    events[0].record()
    for event in events[1:]:
        call()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in itertools.pairwise(events)) / 1e3


def launch_microseconds(calls: Sequence[Callable[[], object]], device: torch.device) -> list[float]:
    """The host's time in each call. They take turns, so that a change in its clock reaches them all."""

    def sample(call: Callable[[], object]) -> float:
        def repeat() -> None:
            for _ in range(_LAUNCHES):
                call()

        return wall_seconds(repeat, device, wait=False) * 1e6 / _LAUNCHES

    turns = [[sample(call) for call in calls] for _ in range(_LAUNCH_SAMPLES)]
    return [statistics.median(times) for times in zip(*turns, strict=True)]


def time_calls(calls: Sequence[Call], device: torch.device) -> Timed:
    """The median time of one of `calls`, which take turns. A GPU replays them as a graph if it can."""
    _lap(calls)  # Compiles, plans and first touches.
    return _time_on_gpu(calls, device) if device.type == "cuda" else _time_on_host(calls)


def _lap(calls: Sequence[Call]) -> torch.Tensor:
    first = calls[0]()
    for call in calls[1:]:
        call()
    return first


def _time_on_host(calls: Sequence[Call]) -> Timed:
    seconds: list[float] = []
    while len(seconds) < _SAMPLES or sum(seconds) < _HOST_SECONDS:
        for index, call in enumerate(calls):
            start = time.perf_counter()
            result = call()
            seconds.append(time.perf_counter() - start)
            if index == 0:
                first = result
    return Timed(statistics.median(seconds) * 1e6, first)


def _waits_for_gpu(call: Call) -> bool:
    """Such a call cannot be captured, and a failed capture can spoil later ones."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.cuda.set_sync_debug_mode("error")
    try:
        call()
    except RuntimeError as error:
        if "synchronizing" not in str(error):
            raise
        return True
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return False


def _warm_seconds(run: Call, device: torch.device) -> float:
    warmed = 0.0
    while warmed < _WARM_SECONDS:
        warmed += wall_seconds(run, device)
    run()  # The first sample then starts on a busy device, like the rest.
    return queued_seconds(run, device, _SAMPLES)


def _time_on_gpu(calls: Sequence[Call], device: torch.device) -> Timed:
    if _waits_for_gpu(calls[0]):
        return Timed(_warm_seconds(lambda: _lap(calls), device) * 1e6 / len(calls), _lap(calls))

    laps = min(8, math.ceil(_GRAPH_SECONDS / wall_seconds(lambda: _lap(calls), device)))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(laps):
            result = _lap(calls)

    def replay() -> torch.Tensor:
        graph.replay()
        return result

    result.fill_(math.nan)  # A kernel that the graph missed leaves this behind.
    return Timed(_warm_seconds(replay, device) * 1e6 / (laps * len(calls)), result.clone(), graphed=True)
