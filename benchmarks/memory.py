"""How far a process's memory rises."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from pathlib import Path

import torch


def _resident() -> dict[str, int]:
    lines = (line.split() for line in Path("/proc/self/status").read_text().splitlines())
    return {words[0]: 1024 * int(words[1]) for words in lines if words[0] in ("VmRSS:", "VmHWM:")}


def resident_bytes() -> int:
    """0 where a sandbox does not tell."""
    return _resident().get("VmRSS:", 0)


def peak_growth(device: torch.device) -> Callable[[], dict[str, int]]:
    """Gives a function for the most bytes added since this call: on the "host", mapped pages included, and
    on a "gpu". A sandbox may not tell the first.
    """
    is_gpu, host = device.type == "cuda", None
    if is_gpu:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
    gpu = torch.cuda.memory_reserved(device) if is_gpu else 0
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        host = _resident()["VmRSS:"]

    def growth() -> dict[str, int]:
        grown = {"gpu": torch.cuda.max_memory_reserved(device) - gpu} if is_gpu else {}
        return grown if host is None else grown | {"host": _resident()["VmHWM:"] - host}

    return growth
