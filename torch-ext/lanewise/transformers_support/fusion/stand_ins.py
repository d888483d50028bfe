"""Runs a module's own forward with cheap functions in place of its children, to see how it uses them."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch import Tensor, nn

from ...modules.packed import portable_attributes
from ..probing import probe_values


def probe_rows(width: int) -> Tensor:
    """Three tokens of very different sizes. The last meets any clamp."""
    sizes = torch.tensor([[0.1], [10], [1e5]], dtype=torch.float64, device="cpu")
    return probe_values(1, 3, width).double() * sizes


def _stand_in(seed: int, width: int | None) -> Callable[[Tensor], Tensor]:
    """A function that shows where in a computation it was called, and keeps large values large."""

    def run(x: Tensor) -> Tensor:
        x = x[..., (torch.arange(width or x.shape[-1], device="cpu") + seed) % x.shape[-1]]
        return x * (1 + seed / 16) + seed

    return run


class StandIns(dict):
    """A function for each module. One that is not given is made when it is first asked for."""

    def __missing__(self, module: nn.Module) -> Callable[[Tensor], Tensor]:
        return self.setdefault(module, _stand_in(len(self) + 1, getattr(module, "out_features", None)))

    def open(self, module: nn.Module, **tensors: Tensor) -> Callable[..., Any]:
        """From now on, the module stands for its own forward over its children's stand-ins and these."""
        shell = object.__new__(type(module))
        children = {name: self[child] for name, child in module._modules.items()}
        vars(shell).update(portable_attributes(module), _modules=children, **tensors)
        self[module] = lambda *args, **kwargs: type(module).forward(shell, *args, **kwargs)
        return self[module]
