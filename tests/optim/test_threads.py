"""How many threads a staged step takes, and that the caller's count comes back."""

import contextlib
import os

import pytest
import torch

from .helpers import BF16, step


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("interrupted", [False, True])
@pytest.mark.parametrize(
    ("cpus", "threads", "expected"), [(8, 8, 7), (8, 10, 7), (8, 7, 7), (16, 8, 8), (7, 7, 7), (1, 1, 1)]
)
def test_a_cpu_is_spared_only_if_threads_fill_many(
    lanewise, staging, monkeypatch, set_threads, cpus, threads, expected, interrupted
):
    seen = []

    def count_threads(batches, inputs):
        seen.append(torch.get_num_threads())
        if interrupted:
            raise KeyboardInterrupt

    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(cpus)))
    monkeypatch.setattr(staging, "run_on_host", count_threads)
    set_threads(threads)
    param = torch.ones(50, 2, dtype=BF16)[:, 0]
    with contextlib.suppress(KeyboardInterrupt):
        step(lanewise.CPUAdamW([param]), [param], 0)
    assert seen == [expected]
    assert torch.get_num_threads() == threads
