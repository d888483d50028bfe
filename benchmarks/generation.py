"""Measures a plain `generate` from outside: no streamer or hook is there to change its path."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from statistics import median_low
from typing import Any

import torch
from torch import Tensor

from . import kernel_times
from .results import Kernel
from .timing import wall_seconds

Generate = Callable[[int], Tensor]  # From the most new tokens, to the prompt with them.

_ENOUGH_SECONDS = 3
_PROFILED_STEPS = 8
_UNPROFILED_TOKENS = 4  # The prefill, and the steps that set up the rest.


@dataclass
class Generation:
    tokens: Tensor  # The prompt's too.
    steps: int  # Each new token but the first is one decode step.
    decode_seconds: float
    first_token_seconds: float
    first_call_extra_seconds: float


def plain_generate(model: Any, prompt: Tensor, **options: Any) -> Generate:
    mask = torch.ones_like(prompt)
    return lambda count: model.generate(prompt, attention_mask=mask, max_new_tokens=count, **options)


def time_generate(generate: Generate, count: int, device: torch.device, most_samples: int = 3) -> Generation:
    """Decode time is that of `count` new tokens less that of one, so it includes any setup in each call."""
    outputs: list[Tensor] = []

    def seconds(count: int) -> float:
        return wall_seconds(lambda: outputs.append(generate(count)), device)

    first, longs, shorts = seconds(count), [], []
    for _ in range(most_samples):
        longs.append(seconds(count))
        shorts.append(seconds(1))
        # A long prefill needs two samples to cancel out. A slow decode drowns its noise in one.
        if sum(longs + shorts) > _ENOUGH_SECONDS and (len(longs) > 1 or longs[0] > 10 * shorts[0]):
            break
    tokens, short = outputs[-2], median_low(shorts)
    steps = tokens.shape[1] - outputs[-1].shape[1]
    return Generation(tokens, steps, median_low(longs) - short, short, first - longs[0])


def decode_kernels(generate: Generate, device: torch.device) -> list[Kernel]:
    """The kernels of one decode step: what a longer generation launches after a shorter one has ended."""
    longer = _UNPROFILED_TOKENS + _PROFILED_STEPS
    generate(longer)  # Captures any graph.
    skipped = len(kernel_times.launches(lambda: generate(_UNPROFILED_TOKENS), device))
    found = kernel_times.launches(lambda: generate(longer), device)[skipped:]
    if not found:
        raise RuntimeError("the profiler saw no kernels")
    return kernel_times.per_step(found, _PROFILED_STEPS)
