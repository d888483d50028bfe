"""An AdamW step on the host, against torch's fused one."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import ModuleType

import torch
from torch import Tensor

from ..workload import Call, Contender, Row, Workload

_TENSORS, _ELEMENTS = 132, 1_660_000
_LR, _DECAY, _EPS = 1e-3, 1e-2, 1e-8


def _adamw(lanewise: ModuleType, device: torch.device) -> Workload:
    start, gradient = torch.randn(2, _ELEMENTS, device=device)

    def contender(name: str, optimizer_type: Callable[..., torch.optim.Optimizer]) -> Contender:
        steps = 0

        def prepare() -> list[Call]:
            params = [start.clone() for _ in range(_TENSORS)]
            for param in params:
                param.grad = gradient.clone()
            optimizer = optimizer_type(params, lr=_LR, eps=_EPS, weight_decay=_DECAY)

            def step() -> Tensor:
                nonlocal steps
                steps += 1
                optimizer.step()
                return params[-1]

            return [step]

        def direction(param: Tensor) -> Tensor:
            """With a constant gradient every step has the same direction. Solves for it."""
            kept = (1 - _LR * _DECAY) ** steps
            return (start * kept - param) * _DECAY / (1 - kept)

        return Contender(name, prepare, finish=direction)

    return Workload(
        contender("Lanewise", lanewise.CPUAdamW),
        [contender("torch fused=True", partial(torch.optim.AdamW, fused=True))],
        lambda: gradient / (gradient.abs() + _EPS),
        streamed_bytes=(4 + 3) * _TENSORS * start.nbytes,
    )


def rows(device: torch.device) -> list[Row]:
    return [Row("adamw/f32", _adamw, on_host=True)]
