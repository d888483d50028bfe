"""Which kernels a step launches, and how long each takes, by torch's profiler."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch.profiler import ProfilerActivity, profile

from .results import Kernel

_LONGEST_NAME = 160


def launches(call: Callable[[], object], device: torch.device) -> list[tuple[str, float]]:
    """Each kernel or copy in order, with its microseconds. Those inside a graph are seen too.

    Where two overlap, as under PDL, the time goes to the first. On the CPU these are the outermost ops.
    """
    on_gpu = device.type == "cuda"
    torch.get_device_module(device).synchronize()
    with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as profiled:
        call()
        torch.get_device_module(device).synchronize()
    # The raw events, because `profiled.events()` spends seconds on building a tree of them.
    events = profiled.profiler.kineto_results.events()
    spans = [
        (event.start_ns(), event.start_ns() + event.duration_ns(), event.name())
        for event in events
        if (event.device_type().name != "CPU") == on_gpu and not event.is_user_annotation()
    ]
    found, busy_until = [], 0
    for start, end, name in sorted(spans, key=lambda span: (span[0], -span[1])):
        if on_gpu or end > busy_until:
            found.append((name[:_LONGEST_NAME], max(0, end - max(start, busy_until)) / 1e3))
        busy_until = max(busy_until, end)
    return found


def per_step(found: list[tuple[str, float]], steps: int) -> list[Kernel]:
    """The launches of `steps` steps, summed by name, with the longest first."""
    times: dict[str, list[float]] = {}
    for name, microseconds in found:
        times.setdefault(name, []).append(microseconds)
    kernels = [Kernel(name, len(each) / steps, round(sum(each) / steps, 2)) for name, each in times.items()]
    return sorted(kernels, key=lambda kernel: -kernel.microseconds)
