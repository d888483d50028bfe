"""Where one step's time goes."""

from __future__ import annotations

import re
from collections import Counter

import torch
from torch.profiler import ProfilerActivity, profile

from ..workload import Call

# The first pattern that a kernel's name matches decides.
_KINDS = {
    "Lanewise attention": r"lanewise.*(attention|attn|merge)",
    "Lanewise router": r"lanewise.*route",
    "Lanewise norms and rotary": r"lanewise.*(tokenwise|rms_norm|rotary)",
    "Lanewise experts and projections": r"lanewise",
    "torch matmuls": r"nvjet|gemm|gemv|cublas|cutlass|Cijk|splitK|aten::(add|b)?mm",
    "torch's small kernels (residuals, cache, and any norms and rotary)": r"",
}
_LONGEST_SHOWN = 5


def summary(step: Call, device: torch.device) -> tuple[tuple[str, ...], dict[str, float]]:
    """Kernel times from one step outside a graph, as text and as each kind's share.

    Where two overlap, the time goes to the first.
    """
    on_gpu = device.type == "cuda"
    step()
    with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as profiled:
        step()
        torch.get_device_module(device).synchronize()
    microseconds: Counter[str] = Counter()
    calls: Counter[str] = Counter()
    events = [event for event in profiled.events() if (event.device_type.name != "CPU") == on_gpu]
    last_end = 0.0
    for event in sorted(events, key=lambda event: event.time_range.end):
        start, last_end = max(event.time_range.start, last_end), event.time_range.end
        microseconds[event.name] += last_end - start if on_gpu else event.self_cpu_time_total
        calls[event.name] += 1
    total = sum(microseconds.values())
    if not total:
        return ("the profiler saw no kernels",), {}

    def line(label: str, names: list[str]) -> str:
        spent, count = (sum(totals[name] for name in names) for totals in (microseconds, calls))
        return f"{spent / 1e3:7.2f} ms {spent / total:4.0%} {count:5} calls  {label}"

    kinds: dict[str, list[str]] = {kind: [] for kind in _KINDS}
    for name in microseconds:
        kinds[next(kind for kind, pattern in _KINDS.items() if re.search(pattern, name))].append(name)
    longest = [line(f"  {name[:110]}", [name]) for name, _ in microseconds.most_common(_LONGEST_SHOWN)]
    lines = (*(line(kind, names) for kind, names in kinds.items() if names), "the longest:", *longest)
    return lines, {kind: sum(microseconds[name] for name in names) / total for kind, names in kinds.items()}
