"""Whole models' results, as tables."""

from __future__ import annotations

import math

from .lines import BATCHES, Entry

Table = list[list[str]]

# As a share of the RMS of stock's logits. In narrow models of these depths, stock's own bf16 was typically 2%
# from its f32, and 11% at the worst token. Leaving out attention or the experts gave 19% to 73%.
_WRONG = 0.10
_HEADINGS = [
    "phase",
    "weights",
    "setting",
    "ms",
    "tokens/s",
    "ratio",
    "to best",
    "ungraphed",
    "GB",
    "peak",
    "error",
    "note",
]
_WEIGHTS = ("bf16", "MXFP4")


def table(entries: list[Entry], context: int) -> tuple[Table, bool]:
    """Every line of one model. Also says whether all of ours ran and were right.

    "ratio" is against stock's fastest line in the same mode, and "to best" against its fastest of all.
    """
    rows, holds = [_HEADINGS], True
    for phase in dict.fromkeys(entry.line.phase for entry in entries):
        rivals = [entry for entry in entries if entry.line.phase == phase]
        rivals.sort(key=lambda entry: (entry.line.compiled, entry.line.is_ours, entry.milliseconds))
        stock = [entry for entry in rivals if not entry.line.is_ours and entry.logits is not None]
        for entry in rivals:
            error = _error(entry, stock[0]) if stock and entry.logits is not None else math.nan
            holds &= error <= _WRONG or not entry.line.is_ours
            rows.append(
                [phase, entry.line.weights, entry.line.setting, *_figures(entry, stock, error, context)]
            )
    return rows, holds


def summary(models: dict[str, list[Entry]], compiled: bool) -> Table:
    """Stock's fastest setting in each phase, beside ours with every layer switched."""
    rows = [
        [
            "shape",
            "phase",
            "stock's fastest",
            "stock bf16, ms",
            *(f"Lanewise {each}, ms" for each in _WEIGHTS),
        ]
    ]
    for name, entries in models.items():
        for phase in BATCHES:
            rivals = [each for each in entries if (each.line.phase, each.line.compiled) == (phase, compiled)]
            timed = [each for each in rivals if each.logits is not None]
            if stock := [each for each in timed if not each.line.is_ours]:
                best = min(stock, key=lambda entry: entry.milliseconds)
                ours = {each.line.weights: each.milliseconds for each in timed if each.line.layers}
                times = [ours.get(weights, math.nan) for weights in _WEIGHTS]
                cells = [f"{time:.2f} ({best.milliseconds / time:.2f}x)" for time in times]
                setting = f"{best.line.attention}, {best.line.experts}"
                rows.append([name, phase, setting, f"{best.milliseconds:.2f}", *cells])
    return rows


def shares(models: dict[str, list[Entry]]) -> Table:
    """Where the kernels' time goes in a decode step at batch 1, as the model runs without a compiler."""
    columns = {
        f"{name}, {entry.line.weights}": entry.shares
        for name, entries in models.items()
        for entry in entries
        if entry.shares and entry.line.phase == "decode b1" and not entry.line.compiled
    }
    kinds = dict.fromkeys(kind for column in columns.values() for kind in column)
    return [
        ["kernels", *columns],
        *([kind, *(f"{each.get(kind, 0):.0%}" for each in columns.values())] for kind in kinds),
    ]


def _error(entry: Entry, reference: Entry) -> float:
    return float(((entry.logits - reference.logits) ** 2).sum() / (reference.logits**2).sum()) ** 0.5


def _figures(entry: Entry, stock: list[Entry], error: float, context: int) -> list[str]:
    if entry.logits is None:
        return [""] * 8 + [f"not run: {entry.note}"]
    line, milliseconds = entry.line, entry.milliseconds
    alike = [rival for rival in stock if rival.line.compiled == line.compiled]
    bests = [min((rival.milliseconds for rival in rivals), default=math.nan) for rivals in (alike, stock)]
    tokens = BATCHES[line.phase] * (1 if "decode" in line.phase else context)
    others = (entry.ungraphed_milliseconds, entry.gigabytes, entry.peak_gigabytes)
    return [
        f"{milliseconds:.2f}",
        f"{1e3 * tokens / milliseconds:.0f}",
        *(f"{best / milliseconds:.2f}x" for best in bests),
        *("" if math.isnan(figure) else f"{figure:.1f}" for figure in others),
        f"{error:.1%}",
        f"{entry.note}{'' if error <= _WRONG else ' WRONG or unchecked'}".strip(),
    ]
