"""One model's results, as text."""

from __future__ import annotations

import math

from .lines import BATCHES, Entry

# As a share of the RMS of stock's logits. In narrow models of these depths, stock's own bf16 was typically 2%
# from its f32, and 11% at the worst token. Leaving out attention or the experts gave 19% to 73%.
_WRONG = 0.10
_HEADING = "{:<63}{:>8}{:>9}{:>7}{:>8}{:>10}{:>6}{:>6}{:>7}".format(
    "", "ms", "tokens/s", "ratio", "to best", "ungraphed", "GB", "peak", "error"
)


def table(entries: list[Entry], context: int) -> tuple[list[str], bool]:
    """Also says whether all of ours ran and were right.

    "ratio" is against stock's fastest line in the same mode, and "to best" against its fastest of all.
    """
    rows, holds = [_HEADING], True
    for phase in dict.fromkeys(entry.line.phase for entry in entries):
        rivals = [entry for entry in entries if entry.line.phase == phase]
        rivals.sort(key=lambda entry: (entry.line.compiled, entry.line.is_ours, entry.milliseconds))
        stock = [entry for entry in rivals if not entry.line.is_ours and entry.logits is not None]
        for entry in rivals:
            error = _error(entry, stock[0]) if stock and entry.logits is not None else math.nan
            holds &= error <= _WRONG or not entry.line.is_ours
            rows.append(f"{entry.line!s:<63}{_figures(entry, stock, error, context)}".rstrip())
    return rows, holds


def _error(entry: Entry, reference: Entry) -> float:
    return float(((entry.logits - reference.logits) ** 2).sum() / (reference.logits**2).sum()) ** 0.5


def _figures(entry: Entry, stock: list[Entry], error: float, context: int) -> str:
    if entry.logits is None:
        return f"not run: {entry.note}"
    line, milliseconds = entry.line, entry.milliseconds
    alike = [rival for rival in stock if rival.line.compiled == line.compiled]
    ratio, to_best = (
        min((rival.milliseconds for rival in rivals), default=math.nan) / milliseconds
        for rivals in (alike, stock)
    )
    tokens = BATCHES[line.phase] * (1 if "decode" in line.phase else context)
    return (
        f"{milliseconds:8.2f}{1e3 * tokens / milliseconds:9.0f}{ratio:6.2f}x{to_best:7.2f}x"
        f"{entry.ungraphed_milliseconds:10.1f}{entry.gigabytes:6.1f}{entry.peak_gigabytes:6.1f}{error:7.1%} "
        f"{entry.note}{'' if error <= _WRONG else ' WRONG or unchecked'}"
    )
