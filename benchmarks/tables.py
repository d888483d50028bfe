"""Results as text for a terminal, and as Markdown."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from . import layouts
from .layouts import rounded
from .results import Result, Run, Timing

_HEADINGS = ("row", "ours, us", "error", "of limit", "peer", "peer, us", "error", "ratio")
_LINE = "{:<33} {:>9} {:>7} {:>12}  {:<34} {:>9} {:>7} {:>7}"
TEXT_HEADING = _LINE.format(*_HEADINGS)


def _time_and_error(timing: Timing) -> list[str]:
    return [layouts.time_cell(timing), layouts.error_cell(timing)]


def _label(peer: Timing, ours: Timing) -> str:
    ungraphed = ours.graphed and peer.counted and not peer.graphed
    details = ", ".join(filter(None, [peer.setting, "no graph" if ungraphed else ""]))
    return f"{peer.name} ({details})" if details else peer.name


def _cells(result: Result) -> list[list[str]]:
    """A line for each peer. Only the first names the row."""
    ours = result.ours.counted
    left = [result.row, *_time_and_error(result.ours), layouts.limit_cell(result)]
    right = [
        [
            _label(peer, result.ours),
            *_time_and_error(peer),
            f"{peer.counted / ours:.2f}x" if ours and peer.counted else "",
        ]
        for peer in result.best_peers()
    ] or [[""] * 4]
    return [left + right[0]] + [[""] * 4 + cells for cells in right[1:]]


def _problems(result: Result) -> list[str]:
    timings = [result.ours, *result.peers]
    problems = [f"{_label(timing, timing)}: {timing.problem}" for timing in timings if timing.problem]
    others = {"limit": result.limit_problem, "launches": result.kernels_problem}
    return problems + [f"{name}: {problem}" for name, problem in others.items() if problem]


def _spread(result: Result) -> list[str]:
    """One line, if the row was timed in several rounds."""
    ranges = [
        f"{_label(timing, timing)} {rounded(min(timing.rounds))} to {rounded(max(timing.rounds))} us"
        for timing in (result.ours, *result.best_peers())
        if timing.counted and timing.rounds
    ]
    return (
        [f"{len(result.ours.rounds)} rounds: {'; '.join(ranges)}"] if result.ours.counted and ranges else []
    )


def text(result: Result) -> str:
    lines = [_LINE.format(*cells).rstrip() for cells in _cells(result)]
    lines += [f"  {spread}" for spread in _spread(result)]
    return "\n".join(lines + [f"  ! {problem}" for problem in _problems(result)])


def machine_lines(machine: dict[str, Any]) -> list[str]:
    def flat(value: Any) -> str:
        if isinstance(value, dict):
            return ", ".join(f"{key} {flat(item)}" for key, item in value.items() if item)
        return " ".join(map(str, value)) if isinstance(value, (list, tuple)) else str(value)

    return [f"{key}: {flat(value)}" for key, value in machine.items() if value]


def _markdown_row(cells: Iterable[str]) -> str:
    return "| " + " | ".join(cells) + " |"


def markdown_table(rows: list[list[str]]) -> str:
    """Columns of figures are set to the right."""
    headings, *body = rows
    has_words = [any(cell[:1].isalpha() for cell in column) for column in zip(*body, strict=True)]
    rule = "|" + "".join("---|" if words else "--:|" for words in has_words)
    return "\n".join([_markdown_row(headings), rule, *map(_markdown_row, body)])


def own_tables(results: Sequence[Result]) -> list[str]:
    """A table for each group of rows that has a layout of its own."""
    groups = {
        layout: [each for each in results if layouts.own(each) is layout] for layout in layouts.OWN.values()
    }
    return [markdown_table(layout(rows)) for layout, rows in groups.items() if rows]


def kernel_profile(result: Result) -> str:
    """The rest of a step's wall clock is gaps between kernels, and the host."""
    total = sum(kernel.microseconds for kernel in result.kernels)
    lines = [
        f"{result.row}: kernels take {total:.0f} us of a step's {layouts.time_cell(result.ours)}",
        f"{'us':>9} {'share':>6} {'launches':>9} {'us each':>8}  kernel",
    ]
    for kernel in result.kernels:
        time, count = kernel.microseconds, kernel.launches
        lines.append(f"{time:9.1f} {time / total:6.1%} {count:9.1f} {time / count:8.1f}  {kernel.name}")
    return "\n".join(lines)


def markdown(run: Run) -> str:
    """All of a run: its machine, its tables, the rounds' ranges, and what failed."""
    lines = [f"- {line}" for line in machine_lines(run.machine)]
    if ops := [result for result in run.results if not layouts.own(result)]:
        lines += ["", _markdown_row(_HEADINGS), "|---|--:|--:|--:|---|--:|--:|--:|"]
        lines += [_markdown_row(cells) for result in ops for cells in _cells(result)]
        lines += ["", "The ratio is the peer's time over ours."]
    for table in own_tables(run.results):
        lines += ["", table]
    rows_by_problem: dict[str, list[str]] = {}
    for result in run.results:
        for problem in _problems(result):
            rows_by_problem.setdefault(problem, []).append(result.row)
    notes = [f"- {result.row}, {spread}" for result in run.results for spread in _spread(result)]
    for problem, rows in rows_by_problem.items():
        notes.append(f"- `{problem}` ({rows[0] if len(rows) == 1 else f'{len(rows)} rows'})")
    return "\n".join([*lines, "", *notes] if notes else lines)
