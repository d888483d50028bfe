"""Combines repeats of a row. Ours and the peers take turns, so a clock that drifts slows them alike."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from dataclasses import replace
from itertools import zip_longest

from .results import Result, Timing


def _median_timing(rounds: Sequence[Timing]) -> Timing:
    """A problem in any round stands, and so does the worst error. Other figures are the first round's."""
    times = [timing.microseconds for timing in rounds if timing.microseconds is not None]
    return replace(
        rounds[0],
        microseconds=statistics.median(times) if times else None,
        error=max((timing.error for timing in rounds if timing.error is not None), default=None),
        problem=next((timing.problem for timing in rounds if timing.problem), None),
        rounds=times,
    )


def median_of(rounds: Sequence[Result]) -> Result:
    if len(rounds) == 1:
        return rounds[0]
    # A round that crashed has only the peers up to the crash.
    turns = zip_longest(*(result.peers for result in rounds))
    limits = [result.limit for result in rounds if result.limit]
    limits.sort(key=lambda limit: limit.microseconds)
    return Result(
        rounds[0].row,
        _median_timing([result.ours for result in rounds]),
        [_median_timing([timing for timing in peer if timing]) for peer in turns],
        limits[(len(limits) - 1) // 2] if limits else None,
        next((result.limit_problem for result in rounds if result.limit_problem), None),
    )
