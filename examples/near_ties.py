"""Compares models that select experts or keys, where rounding can turn a near tie either way.

Either choice is then right, but everything after it differs. So the reference takes the choices of the model
under test, which leaves only rounding between their logits, and the choices are judged apart.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


def shortfall(scores: Tensor, chosen: Tensor) -> Tensor:
    """For each row, how far the chosen scores are from the best ones. Any true top-k gives 0."""
    best = scores.topk(chosen.shape[-1]).values
    taken = scores.gather(-1, chosen.long()).sort(descending=True).values
    return torch.where(best == taken, 0, (best - taken).abs()).amax(-1)


class Following(TorchFunctionMode):
    """Makes each `topk` give the next of `choices`. `decisions` collects the scores, with that choice."""

    def __init__(self, choices: Iterable[Tensor]) -> None:
        super().__init__()
        self.choices = iter(choices)
        self.decisions: list[tuple[Tensor, Tensor]] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if function not in (torch.topk, Tensor.topk):
            return result
        scores, chosen = args[0], next(self.choices).reshape(result.indices.shape).long()
        chosen = chosen % scores.shape[-1]  # -1 is a place left empty, and then the last score is masked.
        self.decisions.append((scores.detach(), chosen))
        return type(result)((scores.gather(-1, chosen), chosen))
