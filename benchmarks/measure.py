"""Measures rows. This is the side of the runner that touches the device."""

from __future__ import annotations

import gc
import math
import os
import sys
import traceback
from collections.abc import Iterator
from multiprocessing.connection import Connection
from types import ModuleType

import torch

from tools import local

from . import machine, workloads
from .limits import limit_of
from .results import Result, Timing
from .settings import Settings
from .timing import time_calls
from .workload import Contender, Outcome, Row, Trial

UNFINISHED = "crashed or hung"


def worst_error(result: torch.Tensor, reference: torch.Tensor) -> float:
    """The largest error of any element, as a share of the largest reference value in its row."""
    if result.shape != reference.shape:
        raise ValueError(f"the result has shape {tuple(result.shape)}, not {tuple(reference.shape)}")
    errors = (result.float() - reference).abs().amax(-1) / reference.abs().amax(-1)
    return errors.max().item()


def _explain(error: Exception) -> str:
    if os.environ.get("LANEWISE_BENCH_TRACE"):
        traceback.print_exception(type(error), error, error.__traceback__)
    first_line = next(iter(str(error).strip().splitlines()), "")
    return f"{type(error).__name__}: {first_line}"[:240]


def _outcome(contender: Contender | Trial, reference: torch.Tensor | None, device: torch.device) -> Outcome:
    if isinstance(contender, Trial):
        gc.collect()  # An earlier trial's model would count in this one's peak memory.
        return contender.run()
    assert reference is not None
    timed = time_calls(contender.prepare(), device)
    error = worst_error(contender.finish(timed.result), reference)
    return Outcome(timed.microseconds, error, graphed=timed.graphed)


def _time(contender: Contender | Trial, reference: torch.Tensor | None, device: torch.device) -> Timing:
    timing = Timing(contender.name, contender.setting)
    try:
        outcome = _outcome(contender, reference, device)
    except Exception as problem:
        timing.problem = _explain(problem)
        return timing
    timing.microseconds, timing.graphed, timing.figures = (
        outcome.microseconds,
        outcome.graphed,
        outcome.figures,
    )
    if (error := outcome.error) is not None:
        timing.error = error if math.isfinite(error) else None
        if not error <= contender.tolerance:
            timing.problem = f"the result is off by {error:.1%}, past the bound of {contender.tolerance:.0%}"
    return timing


def _is_usable(device: torch.device) -> bool:
    """A bad access on a GPU fails every later call in the process."""
    try:
        return bool(torch.ones(1, device=device).item())
    except RuntimeError:
        return False


def measure(row: Row, lanewise: ModuleType, device: torch.device, with_peers: bool) -> Iterator[Result]:
    """Yields the result so far before each step, as it should read if that step never returns."""
    device = torch.device("cpu") if row.on_host else device
    result = Result(row.name, Timing("Lanewise", problem=UNFINISHED))
    yield result
    torch.manual_seed(0)
    try:
        workload = row.build(lanewise, device)
        reference = workload.reference() if workload.reference else None
    except Exception as problem:
        result.ours.problem = _explain(problem)
        yield result
        return
    result.ours = _time(workload.ours, reference, device)
    workload.read_bytes = int(result.ours.figures.get("read_bytes", workload.read_bytes))

    if (workload.read_bytes or workload.streamed_bytes) and _is_usable(device):
        result.limit_problem = UNFINISHED
        yield result
        try:
            result.limit, result.limit_problem = limit_of(workload, device), None
        except Exception as problem:
            result.limit_problem = _explain(problem)

    for peer in workload.peers if with_peers else ():
        if not _is_usable(device):
            result.peers.append(Timing(peer.name, peer.setting, problem="the device had failed"))
            continue
        result.peers.append(Timing(peer.name, peer.setting, problem=UNFINISHED))
        yield result
        result.peers[-1] = _time(peer, reference, device)
    yield result


def profile(row: Row, lanewise: ModuleType, device: torch.device) -> Iterator[Result]:
    """Like `measure`, but it fills in only the kernels."""
    result = Result(row.name, Timing("Lanewise"), kernels_problem=UNFINISHED)
    yield result
    torch.manual_seed(0)
    try:
        kernels = row.build(lanewise, device).kernels
        assert kernels is not None
        result.kernels, result.kernels_problem = kernels(), None
    except Exception as problem:
        result.kernels_problem = _explain(problem)
    yield result


def serve(runner: Connection, device_type: str | None, settings: Settings) -> None:
    """The worker's side of `runner.Runner`."""
    try:
        if device_type == "cuda" and not torch.cuda.is_available():
            raise RuntimeError("torch sees no GPU")
        device = torch.device(device_type or ("cuda" if torch.cuda.is_available() else "cpu"))
        # A GPU variant carries the CPU kernels too, and may be the only one that was built.
        lanewise = local.load()
        rows = {row.name: row for row in workloads.rows(device, settings)}
        about = machine.describe(lanewise, device) | {"settings": settings.changes()}
        runner.send((about, list(rows), [name for name, row in rows.items() if row.profiled]))
    except Exception as problem:
        runner.send(f"{type(problem).__name__}: {problem}")
        sys.exit(1)

    while request := runner.recv():
        name, is_profile = request
        on = (rows[name], lanewise, device)
        with torch.no_grad():
            for result in profile(*on) if is_profile else measure(*on, settings.peers):
                runner.send(result)
        if not _is_usable(device):
            os._exit(1)
        gc.collect()
        runner.send(None)
