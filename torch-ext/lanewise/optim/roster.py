"""Which parameters take part in a step."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import compress
from operator import attrgetter
from typing import Any

from torch import Tensor

from . import shards
from .held import Held
from .marks import are_same
from .norm import Norm

Groups = Sequence[Mapping[str, Any]]
_grad = attrgetter("grad")


class Roster:
    """The parameters that have a gradient, each once. It holds no gradient."""

    def __init__(self, groups: Groups) -> None:
        self._by_group = [list(group["params"]) for group in groups]
        self._listed = [param for params in self._by_group for param in params]
        self._grad_types = [type(param.grad) for param in self._listed]
        firsts = {id(param): position for position, param in reversed(list(enumerate(self._listed)))}
        self._takes_part = [
            param.grad is not None and firsts[id(param)] == position
            for position, param in enumerate(self._listed)
        ]
        numbers = (number for number, params in enumerate(self._by_group) for _ in params)

        self.params: list[Tensor] = list(compress(self._listed, self._takes_part))
        self.positions = list(compress(range(len(self._listed)), self._takes_part))  # As in the state dict.
        self.groups = list(compress(numbers, self._takes_part))
        self.has_shards = any(map(shards.is_distributed, self.params))
        self._param_types = list(map(type, self.params))

    @cached_property
    def norm(self) -> Norm:
        return Norm(self.params)

    def gradients(self) -> list[Tensor]:
        return list(map(_grad, self.params))

    def local_gradients(self) -> Held:
        """Sharded as their parameters are, which may take a collective."""
        return Held(list(map(shards.local_gradient, self.params, self.gradients())))

    def gradients_if_current(self, groups: Groups) -> list[Tensor] | None:
        """None if `groups` now call for another roster."""
        listed = [group["params"] for group in groups]
        if len(listed) != len(self._by_group) or not all(map(are_same, listed, self._by_group)):
            return None
        grads = list(map(_grad, self._listed))
        if list(map(type, grads)) != self._grad_types or list(map(type, self.params)) != self._param_types:
            return None
        return grads if len(grads) == len(self.params) else list(compress(grads, self._takes_part))

    def local_parts(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """Of the parameters, or of their gradients."""
        return list(map(shards.local_part, tensors)) if self.has_shards else tensors
