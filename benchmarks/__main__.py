"""Times Lanewise beside its peers and the machine's limits."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from . import tables
from .results import Run
from .rounds import median_of
from .runner import BenchmarkError, Runner, select


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "filters",
        nargs="*",
        help="groups, rows or globs, such as attention, matmul/*/m1, t8 or sweep (default: all but sweeps)",
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: the GPU, if there is one")
    parser.add_argument("--no-peers", action="store_true", help="time only Lanewise and the limits")
    parser.add_argument(
        "--rounds", type=int, default=1, help="time each row this often, and take the medians"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the run here, after every row")
    parser.add_argument("--timeout", type=float, default=300, help="seconds before a step counts as hung")
    parser.add_argument("--list", action="store_true", help="print the rows' names and stop")
    parser.add_argument("--table", type=Path, metavar="FILE", help="print a saved run as Markdown and stop")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error(f"--rounds must be at least 1, not {options.rounds}")
    return options


def main() -> int:
    options = _parse()
    if options.table:
        print(tables.markdown(Run.load(options.table)))
        return 0
    with Runner(options.device, not options.no_peers, options.timeout) as runner:
        if options.list:
            print(*(select(runner.rows, options.filters) if options.filters else runner.rows), sep="\n")
            return 0
        rows = select(runner.rows, options.filters)
        run = Run(runner.machine)
        print(*tables.machine_lines(run.machine), "", tables.TEXT_HEADING, sep="\n", flush=True)
        for row in rows:
            run.results.append(median_of([runner.measure(row) for _ in range(options.rounds)]))
            print(tables.text(run.results[-1]), flush=True)
            if options.json:
                run.save(options.json)
    return int(run.failed)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (BenchmarkError, OSError, ValueError) as error:
        sys.exit(f"benchmarks: {error}")
