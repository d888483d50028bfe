"""Which columns each kind of row has. A layout turns results into cells, with the headings first."""

from __future__ import annotations

import re
import statistics
from collections.abc import Callable, Sequence

from .results import Result, Timing

Table = list[list[str]]
Layout = Callable[[Sequence[Result]], Table]


def rounded(microseconds: float) -> str:
    return f"{microseconds:.{1 if microseconds < 1000 else 0}f}"


def time_cell(timing: Timing, show: Callable[[float], str] = rounded) -> str:
    if timing.counted is None:
        return "not run" if timing.microseconds is None else "wrong"
    return show(timing.counted)


def error_cell(timing: Timing) -> str:
    return "" if timing.error is None else f"{timing.error:.2%}"


def limit_cell(result: Result) -> str:
    ours, limit = result.ours.counted, result.limit
    return f"{limit.microseconds / ours:.0%} {limit.kind}" if ours and limit else ""


def _figure(timing: Timing, key: str, spec: str, unit: float = 1) -> str:
    return format(timing.figures[key] / unit, spec) if key in timing.figures else ""


def _peer_columns(results: Sequence[Result], cell: Callable[[Timing], str]) -> Table:
    """A column for each peer, at its best setting, with its time over ours."""
    names = list(dict.fromkeys(peer.name for result in results for peer in result.peers))
    table = [names]
    for result in results:
        cells, ours = dict.fromkeys(names, ""), result.ours.counted
        for peer in result.best_peers():
            cells[peer.name] = cell(peer) + (
                f" ({peer.counted / ours:.2f}x)" if ours and peer.counted else ""
            )
        table.append(list(cells.values()))
    return table


def _joined(left: Table, right: Table) -> Table:
    return [one + other for one, other in zip(left, right, strict=True)]


def _with_column(table: Table, heading: str, cells: list[str]) -> Table:
    return _joined(table, [[cell] for cell in (heading, *cells)]) if any(cells) else table


def ops(results: Sequence[Result]) -> Table:
    ours = [[each.row, time_cell(each.ours), error_cell(each.ours), limit_cell(each)] for each in results]
    return _joined([["row", "ours, us", "error", "of limit"], *ours], _peer_columns(results, time_cell))


def tokens_per_second(timing: Timing) -> str:
    return time_cell(timing, lambda step: f"{timing.figures['batch'] * 1e6 / step:.0f}")


def _llama_cpp_prefill(result: Result) -> str:
    peer = next((each for each in result.best_peers() if each.name == "llama.cpp"), None)
    if not (peer and peer.counted and result.ours.counted):
        return ""
    theirs, ours = (timing.figures["first_token_ms"] for timing in (peer, result.ours))
    return f"{theirs:.0f} ({theirs / ours:.2f}x)"


def _portable(ours: Timing) -> str:
    """Tokens a second, and the time to the first."""
    figures = ours.figures
    if not ours.counted or "portable_us" not in figures:
        return ""
    return (
        f"{figures['batch'] * 1e6 / figures['portable_us']:.0f}, {figures['portable_first_token_ms']:.0f} ms"
    )


def generate(results: Sequence[Result]) -> Table:
    table = [["row", "tokens/s", "first token, ms", "first call, +s", "GB a step", "launches", "of limit"]]
    table += [
        [
            result.row.removeprefix("generate/"),
            tokens_per_second(result.ours),
            _figure(result.ours, "first_token_ms", ".0f"),
            _figure(result.ours, "first_call_extra_s", ".2f"),
            _figure(result.ours, "read_bytes", ".2f", 1e9),
            f"{sum(kernel.launches for kernel in result.kernels):.0f}" if result.kernels else "",
            limit_cell(result),
        ]
        for result in results
    ]
    table = _with_column(table, "portable path", [_portable(result.ours) for result in results])
    table = _joined(table, _peer_columns(results, tokens_per_second))
    return _with_column(table, "its prefill, ms", [_llama_cpp_prefill(result) for result in results])


def _training(title: str, timings: list[Timing]) -> Table:
    lines = [
        [
            timing.name,
            time_cell(timing, lambda microseconds: f"{microseconds / 1e3:.1f}"),
            _figure(timing, "peak_gib", ".2f"),
            *(_figure(timing, key, ".4f") for key in ("first_loss", "last_loss")),
        ]
        for timing in timings
    ]
    return [[title, "ms", "peak GiB", "first loss", "last loss"], *lines]


def training_loss(results: Sequence[Result]) -> Table:
    (result,) = results
    title = "loss, T {} H {} V {}".format(*re.findall(r"\d+", result.row))
    return _training(title, [result.ours, *result.peers])


def training_step(results: Sequence[Result]) -> Table:
    title = "whole step, {} tokens".format(*re.findall(r"\d+", results[0].row))
    return _training(title, [timing for result in results for timing in (*result.peers, result.ours)])


def training_experts(results: Sequence[Result]) -> Table:
    (result,) = results
    title = "experts, forward and backward, {} tokens".format(*re.findall(r"/t(\d+)", result.row))
    return [line[:3] for line in _training(title, [*result.peers[::-1], result.ours])]


def training_qlora(results: Sequence[Result]) -> Table:
    (result,) = results
    title = "QLoRA step, {} tokens".format(*re.findall(r"/t(\d+)", result.row))
    return _training(title, [*result.peers[::-1], result.ours])


def host_time(results: Sequence[Result]) -> Table:
    table = [["call", "microseconds", "of SDPA's"]]
    if sdpa := [result.ours.figures["sdpa_us"] for result in results if result.ours.counted]:
        table.append(["SDPA", rounded(statistics.median(sdpa)), "1.00"])
    for result in results:
        call = result.row.rpartition("/")[2].replace("+", ", with a ")
        table.append([call, time_cell(result.ours), _figure(result.ours, "of_sdpa", ".2f")])
    return table


OWN: dict[str, Layout] = {
    "host/": host_time,
    "training/loss/": training_loss,
    "training/step/": training_step,
    "training/experts/": training_experts,
    "training/qlora/": training_qlora,
    "generate/": generate,
}


def own(result: Result) -> Layout | None:
    """The layout of a row that is not a plain op's."""
    return next((layout for prefix, layout in OWN.items() if result.row.startswith(prefix)), None)
