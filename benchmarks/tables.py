"""Results as text for a terminal, and as Markdown."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from .results import Result, Run, Timing

_HEADINGS = ("row", "ours, us", "error", "of limit", "peer", "peer, us", "error", "ratio")
_LINE = "{:<33} {:>9} {:>7} {:>12}  {:<34} {:>9} {:>7} {:>7}"
TEXT_HEADING = _LINE.format(*_HEADINGS)


def _rounded(microseconds: float) -> str:
    return f"{microseconds:.{1 if microseconds < 1000 else 0}f}"


def _time_and_error(timing: Timing) -> list[str]:
    error = "" if timing.error is None else f"{timing.error:.2%}"
    if timing.counted is None:
        return ["not run" if timing.microseconds is None else "wrong", error]
    return [_rounded(timing.counted), error]


def _label(peer: Timing, ours: Timing) -> str:
    ungraphed = ours.graphed and peer.counted and not peer.graphed
    details = ", ".join(filter(None, [peer.setting, "no graph" if ungraphed else ""]))
    return f"{peer.name} ({details})" if details else peer.name


def _cells(result: Result) -> list[list[str]]:
    """A line for each peer. Only the first names the row."""
    ours, limit = result.ours.counted, result.limit
    share = f"{limit.microseconds / ours:.0%} {limit.kind}" if ours and limit else ""
    left = [result.row, *_time_and_error(result.ours), share]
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
    return problems + ([f"limit: {result.limit_problem}"] if result.limit_problem else [])


def _spread(result: Result) -> list[str]:
    """One line, if the row was timed in several rounds."""
    ranges = [
        f"{_label(timing, timing)} {_rounded(min(timing.rounds))} to {_rounded(max(timing.rounds))} us"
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


def markdown(run: Run) -> str:
    lines = [f"- {line}" for line in machine_lines(run.machine)]
    lines += ["", _markdown_row(_HEADINGS), "|---|--:|--:|--:|---|--:|--:|--:|"]
    lines += [_markdown_row(cells) for result in run.results for cells in _cells(result)]
    lines += ["", "The ratio is the peer's time over ours."]
    rows_by_problem: dict[str, list[str]] = {}
    for result in run.results:
        for problem in _problems(result):
            rows_by_problem.setdefault(problem, []).append(result.row)
    notes = [f"- {result.row}, {spread}" for result in run.results for spread in _spread(result)]
    for problem, rows in rows_by_problem.items():
        notes.append(f"- `{problem}` ({rows[0] if len(rows) == 1 else f'{len(rows)} rows'})")
    return "\n".join([*lines, "", *notes] if notes else lines)
