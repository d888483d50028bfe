"""Keeps a CPU free for the thread that issues a step's copies."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_FEWEST_CPUS = 8  # Sharing a CPU slows the step by about a tenth. With fewer, giving one up costs more.

# Unlike torch.set_num_threads, it affects only the calling thread.
_set_team_size = getattr(ctypes.CDLL(None), "omp_set_num_threads", None)


@contextmanager
def sparing_a_cpu() -> Iterator[None]:
    """If torch's threads fill every CPU, the caller's ops run on one fewer."""
    threads, cpus = torch.get_num_threads(), len(os.sched_getaffinity(0))
    if _set_team_size is None or not _FEWEST_CPUS <= cpus <= threads:
        yield
        return
    _set_team_size(cpus - 1)
    try:
        yield
    finally:
        _set_team_size(threads)
