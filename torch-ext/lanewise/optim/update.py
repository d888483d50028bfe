"""The fused step on host tensors."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch import Tensor

from .._ops import ops
from .held import Held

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
    steps: int  # Taken before the run was laid out.
    seed: int
    first_element: int

    @property
    def has_copy(self) -> bool:
        return self.weights is not None or self.master is not None


class Inputs(NamedTuple):
    """What one step brings. The first two are indexed by `Run.number`, and the last by `Run.group`."""

    params: Sequence[Tensor]
    grads: Held
    settings: Sequence[Settings]


class Batch:
    """Runs that go in one call, so that threads share small tensors too.

    It knows a parameter that it steps in place only by its address, so it is void once that moves.
    It counts its own steps.
    """

    def __init__(self, runs: Sequence[Run], params: Sequence[Tensor], grads: Sequence[Tensor] | None) -> None:
        self._runs = runs  # The table has only their addresses.
        self._grads = None if grads is None else Held(grads)
        numbers, _, *columns = zip(*runs)
        weights, *others = (() if column[0] is None else column for column in columns)
        grad_numbers = numbers if grads is None else list(range(len(runs)))
        self._table = ops.adamw_runs(weights or [params[number] for number in numbers], *others, grad_numbers)

    def step(self, inputs: Inputs) -> None:
        _adamw_step(self._table, (self._grads or inputs.grads).id, *inputs.settings[self._runs[0].group])


def batches_of(
    runs: Sequence[Run], *, params: Sequence[Tensor] = (), grads: Sequence[Tensor] | None = None
) -> list[Batch]:
    """Runs that step in place need the `params`, and staged ones the buffers that will hold their `grads`."""
    kinds: dict[tuple[int, bool], list[int]] = {}
    for index, run in enumerate(runs):
        kinds.setdefault((run.group, run.master is None), []).append(index)
    return [
        Batch([runs[i] for i in indices], params, None if grads is None else [grads[i] for i in indices])
        for indices in kinds.values()
    ]


def run_on_host(batches: Iterable[Batch], inputs: Inputs) -> None:
    for batch in batches:
        batch.step(inputs)
