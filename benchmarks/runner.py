"""Runs rows in a worker process, so that a crash, a hang or a GPU fault costs one row and not the run."""

from __future__ import annotations

import contextlib
import multiprocessing
from collections.abc import Sequence
from fnmatch import fnmatchcase
from multiprocessing.connection import Connection
from typing import Any

from .results import Result, Timing

_SWEEP = "sweep"


class BenchmarkError(Exception):
    """The run cannot start."""


def select(rows: Sequence[str], filters: Sequence[str]) -> list[str]:
    """The rows that a filter matches, by whole parts of the name. Sweeps have to be asked for."""
    chosen: set[str] = set()
    for pattern in filters or ["*"]:
        offered = [row for row in rows if row.startswith(_SWEEP) == pattern.startswith(_SWEEP)]
        matches = [row for row in offered if fnmatchcase(f"/{row}/", f"*/{pattern}/*")]
        if not matches:
            groups = ", ".join(dict.fromkeys(row.split("/")[0] for row in rows))
            raise BenchmarkError(
                f"no row matches {pattern!r}. The groups are {groups}; --list shows the rows."
            )
        chosen.update(matches)
    return [row for row in rows if row in chosen]


def _serve(runner: Connection, device_type: str | None, with_peers: bool) -> None:
    from .measure import serve  # Only the worker pays for importing torch.

    serve(runner, device_type, with_peers)


class Runner:
    machine: dict[str, Any]
    rows: list[str]

    def __init__(self, device_type: str | None, with_peers: bool = True, timeout: float = 300) -> None:
        self._settings, self._timeout = (device_type, with_peers), timeout
        self._start()

    def __enter__(self) -> Runner:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    def measure(self, row: str) -> Result:
        if not self._worker.is_alive():
            self._start()
        result = Result(row, Timing("Lanewise", problem="the worker did not answer"))
        try:
            self._pipe.send(row)
            while self._pipe.poll(self._timeout):
                update = self._pipe.recv()
                if update is None:
                    return result
                result = update
        except (EOFError, ConnectionError):
            pass
        self._stop()
        return result

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, far_end = context.Pipe()
        self._worker = context.Process(target=_serve, args=(far_end, *self._settings))
        self._worker.start()
        far_end.close()
        try:
            greeting = self._pipe.recv()
        except EOFError:
            greeting = "the worker died while loading the package"
        if isinstance(greeting, str):
            self._stop()
            raise BenchmarkError(greeting)
        self.machine, self.rows = greeting

    def _stop(self) -> None:
        with contextlib.suppress(ConnectionError):
            self._pipe.send(None)
        self._worker.join(5)  # A profiler writes its report when the worker exits by itself.
        self._worker.kill()
        self._worker.join()
