"""A short run of `python -m benchmarks.soak`'s calls."""

import random
from itertools import pairwise
from statistics import mode

import pytest

from benchmarks import soak

CALLS = 40


@pytest.mark.parametrize("leaks", [False, True])
def test_calls_leave_nothing_behind(native, switch, monkeypatch, leaks):
    monkeypatch.setattr(soak, "_LONGEST_PROMPT", 20)
    monkeypatch.setattr(soak, "_LONG_ANSWER", 8)
    pair = switch(native, "qwen3")
    if leaks:
        pair.spy(pair.module("buffers").Buffers, "release", lambda _: object())
    samples = []
    for _ in range(4):
        soak.run_calls(pair.ours, CALLS, random.Random(0))
        samples.append(soak.memory_of(pair.device))
    # A leak shows in each round. What an earlier test left behind may be freed in one.
    is_flat = mode(soak.is_flat(*ends, CALLS) for ends in pairwise(samples))
    assert pair.steps and is_flat != leaks, samples
