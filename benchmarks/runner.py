"""Runs rows in a worker process, so that a crash, a hang or a GPU fault costs one row and not the run."""

from __future__ import annotations

import contextlib
import multiprocessing
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from .results import Result, Run, Timing
from .rounds import median_of
from .settings import Settings

ON_REQUEST = ("sweep", "host", "training", "generate")  # Groups that run only if a filter starts with them.


class BenchmarkError(Exception):
    """The run cannot start."""


def matches_row(pattern: str, row: str) -> bool:
    """By whole parts of the row's name."""
    return fnmatchcase(f"/{row}/", f"*/{pattern}/*")


def _requested_group(name: str) -> str | None:
    group = name.partition("/")[0].rstrip("*")
    return group if group in ON_REQUEST else None


def select(rows: Sequence[str], filters: Sequence[str]) -> list[str]:
    """The rows that a filter matches, in their own order."""
    chosen: set[str] = set()
    for pattern in filters or ["*"]:
        offered = [row for row in rows if _requested_group(row) == _requested_group(pattern)]
        matches = [row for row in offered if matches_row(pattern, row)]
        if not matches:
            groups = ", ".join(dict.fromkeys(row.split("/")[0] for row in rows))
            raise BenchmarkError(
                f"no row matches {pattern!r}. The groups are {groups}; --list shows the rows."
            )
        chosen.update(matches)
    return [row for row in rows if row in chosen]


def _serve(runner: Connection, device_type: str | None, settings: Settings) -> None:
    from .measure import serve  # Only the worker pays for importing torch.

    serve(runner, device_type, settings)


class Runner:
    machine: dict[str, Any]
    rows: list[str]
    _profiled: list[str]

    def __init__(
        self, device_type: str | None, settings: Settings | None = None, timeout: float = 300
    ) -> None:
        self._settings, self._timeout = (device_type, settings or Settings()), timeout
        self._start()

    def __enter__(self) -> Runner:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    def fill(
        self, run: Run, rows: Sequence[str], rounds: int = 1, path: Path | None = None
    ) -> Iterator[Result]:
        """Adds the rows to `run` and yields each once it is timed. `path` is written after every step."""
        for row in rows:
            run.results.append(median_of([self.measure(row) for _ in range(rounds)]))
            if path:
                run.save(path)
            yield run.results[-1]
        # After all the timing, since a profiler slows every later launch. Backwards, to reuse the last model.
        for result in reversed(run.results):
            if result.row in self._profiled and result.ours.microseconds:
                found = self._ask(result.row, is_profile=True)
                result.kernels, result.kernels_problem = (
                    found.kernels,
                    found.kernels_problem or found.ours.problem,
                )
                if path:
                    run.save(path)

    def measure(self, row: str) -> Result:
        return self._ask(row, is_profile=False)

    def _ask(self, row: str, is_profile: bool) -> Result:
        if not self._worker.is_alive():
            self._start()
        result = Result(row, Timing("Lanewise", problem="the worker did not answer"))
        try:
            self._pipe.send((row, is_profile))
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
        self.machine, self.rows, self._profiled = greeting

    def _stop(self) -> None:
        with contextlib.suppress(ConnectionError):
            self._pipe.send(None)
        self._worker.join(5)  # A profiler writes its report when the worker exits by itself.
        self._worker.kill()
        self._worker.join()
