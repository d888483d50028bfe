"""What every benchmark command shares: its common options, and running its rows."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from . import tables
from .results import Run
from .runner import BenchmarkError, Runner, select
from .settings import Settings


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {number}")
    return number


def parser_for(module: str, description: str | None, timeout: float = 300) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"python -m {module}", description=description)
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: the GPU, if there is one")
    parser.add_argument("--no-peers", action="store_true", help="time only Lanewise and the limits")
    parser.add_argument(
        "--rounds", type=positive, default=1, help="time each row this often, and take the medians"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the run here, after every row")
    parser.add_argument("--timeout", type=float, default=timeout, help="seconds before a step counts as hung")
    return parser


def run_rows(options: argparse.Namespace, filters: Sequence[str], settings: Settings) -> Run:
    """Prints each row as it ends."""
    with Runner(options.device, settings, options.timeout) as runner:
        rows, run = select(runner.rows, filters), Run(runner.machine)
        print(*tables.machine_lines(run.machine), "", tables.TEXT_HEADING, sep="\n", flush=True)
        for result in runner.fill(run, rows, options.rounds, options.json):
            print(tables.text(result), flush=True)
    for result in run.results:
        if result.kernels_problem:
            print(f"  ! launches of {result.row}: {result.kernels_problem}")
    for table in tables.own_tables(run.results):
        print(f"\n{table}")
    return run


def exit_with(main: Callable[[], int]) -> None:
    try:
        sys.exit(main())
    except (BenchmarkError, OSError, ValueError) as error:
        sys.exit(f"benchmarks: {error}")
