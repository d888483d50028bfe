"""`quantize_`'s progress report, on stderr. A kernel package may not import tqdm."""

from __future__ import annotations

import re
import sys
import time
from collections.abc import Iterator

_SECONDS_BETWEEN_LOG_LINES = 5
_NAMES_SHOWN = 4


def with_progress(title: str, sizes: dict[str, int]) -> Iterator[str]:
    """Yields each name in `sizes`. A terminal's line is redrawn, and a log gets a new one now and then."""
    if sys.stderr is None:
        yield from sizes
        return
    redraws, total, done, shown_at = sys.stderr.isatty(), sum(sizes.values()), 0, time.monotonic()
    for count, (name, size) in enumerate(sizes.items(), 1):
        yield name
        done += size
        is_last = count == len(sizes)
        if redraws or is_last or time.monotonic() - shown_at > _SECONDS_BETWEEN_LOG_LINES:
            line = f"{title}: {count}/{len(sizes)} modules, {done / 1e6:.0f}/{total / 1e6:.0f} MB"
            print(line, end="\r" if redraws and not is_last else "\n", file=sys.stderr, flush=True)
            shown_at = time.monotonic()


def report_left_dense(caller: str, reasons: dict[str, str], sizes: dict[str, int]) -> None:
    """A line for each reason, the most bytes first."""
    groups: dict[str, list[str]] = {}
    for name, reason in reasons.items():
        groups.setdefault(reason, []).append(name)
    total = {reason: sum(sizes[name] for name in names) for reason, names in groups.items()}
    for reason in sorted(groups, key=lambda reason: -total[reason]):
        shown = in_brief(groups[reason])
        share = total[reason] / (sum(sizes.values()) or 1)
        say(f"{caller}: left {shown} dense ({total[reason] / 1e6:.0f} MB, {share:.0%}): {reason}")


def in_brief(names: list[str]) -> str:
    """Names that differ only in a number are given once."""
    if len(names) > _NAMES_SHOWN:
        names = list(dict.fromkeys(re.sub(r"\b\d+\b", "*", name) for name in names))
    return ", ".join(names[:_NAMES_SHOWN]) + (" and others" if names[_NAMES_SHOWN:] else "")


def say(line: str) -> None:
    if sys.stderr is not None:
        print(line, file=sys.stderr, flush=True)
