"""The fused step on host tensors."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor

from .._ops import ops


class Settings(NamedTuple):
    """In the op's order."""

    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    grad_scale: float
    stochastic: bool


class Update(NamedTuple):
    """One step of one parameter, or of a run of its elements."""

    param: Tensor
    grad: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor
    master: Tensor | None  # With one, the step reads it and only writes `param`.
    step: int
    seed: int
    settings: Settings
    first_element: int = 0


def run_on_host(updates: Iterable[Update]) -> None:
    """Updates that share their settings go in one call, so that threads share small tensors too."""
    batches: dict[tuple[Settings, bool], list[Update]] = {}
    for update in updates:
        batches.setdefault((update.settings, update.master is not None), []).append(update)
    for (settings, has_masters), batch in batches.items():
        params, grads, exp_avgs, exp_avg_sqs, masters, steps, seeds, _, firsts = zip(*batch)
        masters = masters if has_masters else ()
        ops.adamw_step(params, masters, grads, exp_avgs, exp_avg_sqs, steps, seeds, firsts, *settings)
