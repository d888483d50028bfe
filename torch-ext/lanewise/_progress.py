"""A progress line on stderr. A kernel package may not import tqdm."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator

_SECONDS_BETWEEN_LOG_LINES = 5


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
