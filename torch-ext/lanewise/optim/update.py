"""The fused step on host tensors."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch import Tensor

from .._ops import ops

_adamw_step = ops.adamw_step.default


class Settings(NamedTuple):
    """A group's options for one step, in the op's order."""

    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    grad_scale: float
    stochastic: bool


class Run(NamedTuple):
    """What lasts from step to step of a parameter, or of a run of its elements. All of it is on the host."""

    number: int  # Among the parameters that step.
    group: int
    weights: Tensor | None  # None for the parameter itself. With a master, the step only writes it.
    master: Tensor | None
    upload: Tensor | None  # Gets the new weights too.
    exp_avg: Tensor
    exp_avg_sq: Tensor
    seed: int
    first_element: int


class Inputs(NamedTuple):
    """What one step brings. The first three are indexed by `Run.number`, and the last by `Run.group`."""

    params: Sequence[Tensor]
    grads: Sequence[Tensor]
    steps: Sequence[int]
    settings: Sequence[Settings]


class Batch:
    """Runs that go in one call, so that threads share small tensors too."""

    def __init__(self, runs: Sequence[Run], grads: Sequence[Tensor] | None) -> None:
        self._numbers, groups, *tensors, self._seeds, self._first_elements = zip(*runs)
        self._group, self._grads = groups[0], grads
        self._weights, self._masters, self._uploads, *self._moments = (
            () if column[0] is None else column for column in tensors
        )

    def step(self, inputs: Inputs) -> None:
        numbers = self._numbers
        _adamw_step(
            self._weights or [inputs.params[number] for number in numbers],
            self._masters,
            self._uploads,
            self._grads or [inputs.grads[number] for number in numbers],
            *self._moments,
            [inputs.steps[number] for number in numbers],
            self._seeds,
            self._first_elements,
            *inputs.settings[self._group],
        )


def batches_of(runs: Sequence[Run], grads: Sequence[Tensor] | None = None) -> list[Batch]:
    """`grads` are the buffers in which the runs find their gradients, if not in the parameters' own."""
    kinds: dict[tuple[int, bool], list[int]] = {}
    for index, run in enumerate(runs):
        kinds.setdefault((run.group, run.master is None), []).append(index)
    return [
        Batch([runs[i] for i in indices], None if grads is None else [grads[i] for i in indices])
        for indices in kinds.values()
    ]


def run_on_host(batches: Iterable[Batch], inputs: Inputs) -> None:
    for batch in batches:
        batch.step(inputs)
