"""The fused step on host tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._ops import ops

_adamw_step = ops.adamw_step.default


class Settings(NamedTuple):
    """What changes from step to step, in the op's order."""

    steps: int  # Since the runs were laid out, this one included.
    options: list[float]  # For each group: lr, the betas, eps, the weight decay, and 1 if it is stochastic.
    grad_scale: float


class Run(NamedTuple):
    """The host tensors and constants for stepping a parameter, or a contiguous range of its elements."""

    number: int  # Among the parameters that step.
    weights: Tensor | None  # The parameter or its shadow. None if the master stands in for it.
    master: Tensor | None
    upload: Tensor | None  # Gets the new weights too.
    exp_avg: Tensor
    exp_avg_sq: Tensor
    group: int
    steps: int  # Taken before the run was laid out.
    seed: int
    first_element: int


class Batch:
    """Runs that are stepped in one call, so that even small tensors are spread over the threads.

    It holds only their tensors' addresses, so none of them may move.
    """

    def __init__(self, runs: Sequence[Run]) -> None:
        absent = torch.empty(0, device="cpu")
        _, *columns = zip(*runs)
        self._table = ops.adamw_runs(*([absent if x is None else x for x in column] for column in columns))

    def step(self, grads: Sequence[Tensor], settings: Settings) -> None:
        """Each gradient covers one or more of the runs, in order."""
        _adamw_step(self._table, grads, *settings)
