"""What a model gets in place of its attention mask during a decode step of ours."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

from torch import Tensor

from .lazy_mask import last_queries


class NotReplayableError(RuntimeError):
    """The step needs something that a graph cannot hold. The message says what, for `describe`."""


class StepCache:
    """Marks the cache of such a step, for a layer that gets no mask. Its own class needs transformers."""


def step_among(inputs: dict[str, Any]) -> Any:
    """The cache among a layer's keyword arguments, whatever its name, if this is a step of ours."""
    for each in inputs.values():
        if isinstance(each, StepCache):
            return each
    return None


@dataclasses.dataclass(frozen=True)
class StepMask:
    """It leads each layer to the step, whose lengths are on the GPU. Using it as a tensor raises."""

    step: Any
    window: tuple[int, int] | None = None  # None unless the mask is a plain window.
    ndim = 2

    def to(self, *_: Any, **__: Any) -> StepMask:
        return self

    def __getitem__(self, index: Any) -> StepMask:
        if last_queries(index) is None:
            raise NotReplayableError("it slices its attention mask")
        return self


class Softmax(NamedTuple):
    scale: float | None
    softcap: float
    sinks: Tensor | None
