"""Times whole models in transformers: stock at each of its settings, and Lanewise in bf16 and MXFP4."""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path

from ..results import Sheet
from ..tables import markdown_table
from .lines import BATCHES, STOCK_ATTENTIONS, Entry, Line, lines_for
from .table import shares, summary, table
from .workers import Worker


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=STOCK_ATTENTIONS, default=list(STOCK_ATTENTIONS))
    for flag, words in (
        ("--phases", "to time as they are"),
        ("--compile", "to time under torch.compile"),
        ("--profile", "whose time to break down"),
    ):
        parser.add_argument(
            flag, nargs="*", choices=BATCHES, default=list(BATCHES), help=f"the phases {words} (default: all)"
        )
    parser.add_argument(
        "--compile-mode", choices=["default", "max-autotune-no-cudagraphs"], default="default"
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: the GPU, if there is one")
    parser.add_argument("--context", type=int, default=1024)
    parser.add_argument("--layers", type=int, help="fewer layers, for a device that cannot hold them all")
    parser.add_argument("--tiny", action="store_true", help="shrink the models, to try the benchmark itself")
    parser.add_argument("--jobs", type=int, default=4, help="workers that compile at once, with 5 GB each")
    parser.add_argument("--timeout", type=float, default=600, help="seconds before a worker counts as hung")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the run here, after every worker")
    options = parser.parse_args(arguments)
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    return options


def jobs_for(options: argparse.Namespace) -> list[tuple[str, list[Line]]]:
    """The uncompiled lines of a model share a worker. Each compiled line has its own."""
    jobs = [(name, lines_for(name, options.phases, compiled=False)) for name in options.models]
    jobs += [(name, [line]) for name in options.models for line in lines_for(name, options.compile, True)]
    return [(name, lines) for name, lines in jobs if lines]


def tabulate(sheet: Sheet, models: dict[str, list[Entry]], context: int) -> bool:
    """Says whether all of ours ran and were right."""
    sheet.tables = {
        "compiled": summary(models, True),
        "uncompiled": summary(models, False),
        "shares": shares(models),
    }
    all_hold = True
    for name, entries in models.items():
        sheet.tables[name], holds = table(entries, context)
        all_hold &= holds
    return all_hold


def main(arguments: list[str] | None = None) -> int:
    options = parse(arguments)
    # Packing and expanding 60 GB in place would otherwise fragment the device's memory.
    os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    jobs = jobs_for(options)
    entries: dict[str, list[Entry]] = {name: [] for name in options.models}
    sheet, all_hold = Sheet([]), True
    for first in range(0, len(jobs), options.jobs):
        workers = [Worker(name, lines, options) for name, lines in jobs[first : first + options.jobs]]
        machines = [worker.wait_until_ready() for worker in workers]
        if first == 0:
            size = ", tiny" * options.tiny + (f", {options.layers} layers" if options.layers else "")
            sheet.machine = [*max(machines), f"context: {options.context}{size}"]
            print(*sheet.machine, "", sep="\n", flush=True)
        for worker in workers:
            entries[worker.name] += worker.take_turn()
            all_hold = tabulate(sheet, entries, options.context)
            sheet.save(options.json)

    for name, found in entries.items():
        if found:
            print(f"\n{name}\n{markdown_table(sheet.tables[name])}")
        for entry in found:
            if entry.profile:
                print(f"\n{entry.line}", *entry.profile, sep="\n")
    return int(not all_hold)


if __name__ == "__main__":
    sys.exit(main())
