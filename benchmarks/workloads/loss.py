"""The output head and its cross-entropy, forward and backward, against Liger and plain torch."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..workload import Call, Contender, Row, Workload

Loss = Callable[[Tensor, Tensor, Tensor], Tensor]


class Shape(NamedTuple):
    tokens: int
    features: int
    vocabulary: int


SHAPES = {"cuda": Shape(8192, 2560, 151936), "cpu": Shape(512, 576, 49152)}


def _eager(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(functional.linear(hidden, weight).float(), labels)


def _liger(hidden: Tensor, weight: Tensor, labels: Tensor, **options: int) -> Tensor:
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

    return liger_fused_linear_cross_entropy(hidden, weight, labels, **options)


def peers(device: torch.device) -> dict[str, Loss]:
    if device.type != "cuda":
        return {"torch": _eager}
    # Liger's own chunks have 256 rows at this shape. The option, which its modules lack, makes them our size.
    return {
        "Liger": _liger,
        "Liger, chunk_mem_const=16": partial(_liger, chunk_mem_const=16),
        "torch": _eager,
    }


class Problem:
    def __init__(self, shape: Shape, device: torch.device) -> None:
        tokens, features, vocabulary = shape
        self.hidden = torch.randn(tokens, features, dtype=torch.bfloat16, device=device)
        self.weight = self.hidden.new_empty(vocabulary, features).normal_(std=features**-0.5)
        self.labels = torch.randint(vocabulary, (tokens,), device=device)

    @torch.enable_grad()
    def run(self, loss_of: Loss) -> tuple[Tensor, ...]:
        """The loss, and the gradients of hidden and weight."""
        inputs = [tensor.detach().requires_grad_() for tensor in (self.hidden, self.weight)]
        loss = loss_of(inputs[0], inputs[1], self.labels)
        return loss.detach(), *torch.autograd.grad(loss, inputs)

    def products(self) -> None:
        """The three GEMMs, each in one piece."""
        logits = self.hidden @ self.weight.T
        torch.mm(logits, self.weight)
        torch.mm(logits.T, self.hidden)

    @torch.enable_grad()
    def reference(self) -> Tensor:
        hidden, weight = (tensor.float().requires_grad_() for tensor in (self.hidden, self.weight))
        total = hidden.new_zeros(())
        for rows in torch.arange(len(hidden), device=hidden.device).split(1024):
            share = _eager(hidden[rows], weight, self.labels[rows]) * len(rows) / len(hidden)
            share.backward()
            total += share.detach()
        assert hidden.grad is not None and weight.grad is not None
        return _stacked(total, hidden.grad, weight.grad)


def _stacked(loss: Tensor, grad_hidden: Tensor, grad_weight: Tensor) -> Tensor:
    return torch.cat([loss.float().expand(1, grad_hidden.shape[1]), grad_hidden, grad_weight])


def _contender(name: str, problem: Problem, loss_of: Loss) -> Contender:
    others: list[Tensor] = []

    def call() -> Tensor:
        loss, grad_hidden, grad_weight = problem.run(loss_of)
        others[:] = loss, grad_hidden
        return grad_weight

    calls: list[Call] = [call]  # The weight alone is far larger than any cache.
    return Contender(
        name, lambda: calls, finish=lambda grad_weight: _stacked(others[0], others[1], grad_weight)
    )


def _loss(shape: Shape, lanewise: ModuleType, device: torch.device) -> Workload:
    problem = Problem(shape, device)
    return Workload(
        _contender("Lanewise", problem, lanewise.vocab_ce_loss),
        [_contender(name, problem, loss_of) for name, loss_of in peers(device).items()],
        problem.reference,
        read_bytes=problem.hidden.nbytes + problem.weight.nbytes,
        flops=3 * 2 * shape.tokens * problem.weight.numel(),
    )


def rows(device: torch.device) -> list[Row]:
    shape = SHAPES[device.type]
    return [Row(f"loss/{shape.vocabulary}x{shape.features}/t{shape.tokens}", partial(_loss, shape))]
