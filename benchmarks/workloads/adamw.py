"""An AdamW step: on the host against torch's fused one and DeepSpeed's, and offloaded against torchao's."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ..workload import Call, Contender, Row, Workload

_TENSORS, _ELEMENTS = 132, 1_660_000
_SMALL_TENSORS, _SMALL_ELEMENTS = 2000, 256
_SPLITS = (_TENSORS, 500, _SMALL_TENSORS)
_LR, _DECAY, _EPS = 2**-10, 1e-2, 1e-8
_F32, _BF16 = torch.float32, torch.bfloat16
_HOST = torch.device("cpu")

OptimizerType = Callable[..., torch.optim.Optimizer]


def _deepspeed(params: list[Tensor], **options: Any) -> torch.optim.Optimizer:
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    return DeepSpeedCPUAdam(params, adamw_mode=True, **options)


def _torchao(params: list[Tensor], **options: Any) -> torch.optim.Optimizer:
    from torchao.optim import CPUOffloadOptimizer

    return CPUOffloadOptimizer(params, torch.optim.AdamW, fused=True, **options)


class _Problem:
    """With a constant gradient every step has the same direction, which is what is checked."""

    def __init__(self, tensors: int, elements: int) -> None:
        self.tensors, self.elements = tensors, tensors * elements
        # Whole multiples of a step, so that bf16 weights lose none of one.
        self.start = torch.randint(-32, 33, (elements,)) * _LR
        self.gradient = torch.randn(elements).to(_BF16).float()

    @classmethod
    def split(cls, tensors: int) -> _Problem:
        """As many elements as in the f32 row."""
        return cls(tensors, _TENSORS * _ELEMENTS // tensors)

    def direction(self) -> Tensor:
        return self.gradient / (self.gradient.abs() + _EPS)

    def contender(
        self,
        name: str,
        optimizer_type: OptimizerType,
        dtype: torch.dtype,
        device: torch.device = _HOST,
        *,
        joined: bool = False,
        with_backward: bool = False,
    ) -> Contender:
        """`joined` puts all the elements in one tensor."""
        steps = 0

        def prepare() -> list[Call]:
            start, gradient = self.start.to(device, dtype), self.gradient.to(device, dtype)
            if joined:
                start, gradient = start.repeat(self.tensors), gradient.repeat(self.tensors)
            params = [start.clone().requires_grad_() for _ in range(1 if joined else self.tensors)]
            for param in params:
                param.grad = gradient.clone()
            optimizer = optimizer_type(params, lr=_LR, eps=_EPS, weight_decay=_DECAY)

            def step() -> Tensor:
                nonlocal steps
                steps += 1
                if with_backward:  # torchao starts its downloads from backward hooks.
                    optimizer.zero_grad()
                    torch.autograd.backward(params, [gradient] * len(params))
                optimizer.step()
                torch.get_device_module(device).synchronize()
                return params[-1][-len(self.start) :]

            return [step]

        def direction_taken(param: Tensor) -> Tensor:
            kept = (1 - _LR * _DECAY) ** steps
            return (self.start * kept - param.to(_HOST, _F32)) * _DECAY / (1 - kept)

        return Contender(name, prepare, finish=direction_taken)

    def host_peers(self) -> list[Contender]:
        return [
            self.contender("torch fused=True, f32", partial(torch.optim.AdamW, fused=True), _F32),
            self.contender("DeepSpeedCPUAdam, f32", _deepspeed, _F32),
        ]

    def workload(self, ours: Contender, peers: list[Contender], dtype: torch.dtype) -> Workload:
        """A step reads the gradient, and reads and writes the weight and two f32 moments."""
        return Workload(ours, peers, self.direction, streamed_bytes=(16 + 3 * dtype.itemsize) * self.elements)


def _shadow(lanewise: ModuleType) -> OptimizerType:
    return partial(lanewise.CPUAdamW, mode="shadow")


def _on_host(lanewise: ModuleType, problem: _Problem, dtype: torch.dtype) -> Workload:
    ours = problem.contender("Lanewise", _shadow(lanewise), dtype)
    return problem.workload(ours, problem.host_peers(), dtype)


def _adamw(lanewise: ModuleType, _: torch.device, dtype: torch.dtype = _F32) -> Workload:
    return _on_host(lanewise, _Problem(_TENSORS, _ELEMENTS), dtype)


def _small_tensors(lanewise: ModuleType, _: torch.device) -> Workload:
    return _on_host(lanewise, _Problem(_SMALL_TENSORS, _SMALL_ELEMENTS), _F32)


def _many_tensors(lanewise: ModuleType, _: torch.device) -> Workload:
    return _on_host(lanewise, _Problem.split(_SMALL_TENSORS), _F32)


def _offloaded(gpu: torch.device, lanewise: ModuleType, _: torch.device) -> Workload:
    """Each call is a backward pass that only delivers the gradients, and a step."""
    problem, shadow = _Problem(_TENSORS, _ELEMENTS), _shadow(lanewise)
    on_gpu = partial(problem.contender, dtype=_BF16, device=gpu, with_backward=True)
    torchao = on_gpu("torchao CPUOffloadOptimizer", _torchao)
    torchao.tolerance = 0.1  # Its moments are bf16.
    peers = [torchao, problem.contender("our host step alone", shadow, _BF16)]
    return problem.workload(on_gpu("Lanewise", shadow), peers, _BF16)


def _split(tensors: int, device: torch.device, lanewise: ModuleType, _: torch.device) -> Workload:
    """What it costs that the same elements come in many tensors."""
    problem, dtype = _Problem.split(tensors), _F32 if device == _HOST else _BF16
    ours = partial(problem.contender, optimizer_type=_shadow(lanewise), dtype=dtype, device=device)
    return problem.workload(ours("Lanewise"), [ours("ours, on one tensor", joined=True)], dtype)


def rows(device: torch.device) -> list[Row]:
    builds: dict[str, Callable[[ModuleType, torch.device], Workload]] = {
        "f32": _adamw,
        "shadow": partial(_adamw, dtype=_BF16),
        "many-tensors": _many_tensors,
        "small-tensors": _small_tensors,
    }
    builds |= {f"split-host-{count}": partial(_split, count, _HOST) for count in _SPLITS}
    if device.type == "cuda":  # The host's clock and memory limit apply to these too.
        builds["offloaded"] = partial(_offloaded, device)
        builds |= {f"split-gpu-{count}": partial(_split, count, device) for count in _SPLITS}
    return [Row(f"adamw/{name}", build, on_host=True) for name, build in builds.items()]
