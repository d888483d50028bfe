"""Random MoE layers and routings, and the layer in plain torch."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .timing import copy_count
from .weights import Mxfp4, random_dense

Weight = Tensor | Mxfp4


@dataclass(frozen=True)
class Model:
    experts: int
    top_k: int
    hidden: int
    inner: int
    gpt_oss: bool = False  # Biases, interleaved rows and its own clamped activation.

    @property
    def options(self) -> dict[str, Any]:
        return {"activation": "gpt_oss", "limit": 7.0, "interleaved": True} if self.gpt_oss else {}

    def activate(self, gate_up: Tensor) -> Tensor:
        if not self.gpt_oss:
            gate, up = gate_up.chunk(2, -1)
            return F.silu(gate) * up
        gate, up = gate_up[..., ::2].clamp(max=7), gate_up[..., 1::2].clamp(-7, 7)
        return gate * torch.sigmoid(1.702 * gate) * (up + 1)


class Projection(NamedTuple):
    """One of the two matrices, for every expert."""

    weight: Weight
    bias: Tensor | None

    @property
    def tensors(self) -> list[Tensor]:
        return list(self.weight) if isinstance(self.weight, Mxfp4) else [self.weight]

    def clone(self) -> Projection:
        clones = [tensor.clone() for tensor in self.tensors]
        return Projection(Mxfp4(*clones) if isinstance(self.weight, Mxfp4) else clones[0], self.bias)

    def expert(self, index: int, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
        parts = [tensor[index] for tensor in self.tensors]
        values = Mxfp4(*parts).values() if isinstance(self.weight, Mxfp4) else parts[0]
        return values.to(dtype), None if self.bias is None else self.bias[index].to(dtype)

    def dense(self) -> Projection:
        if not isinstance(self.weight, Mxfp4):
            return self
        experts = [self.expert(index, torch.bfloat16)[0] for index in range(len(self.weight.blocks))]
        return Projection(torch.stack(experts), self.bias)


class Routing(NamedTuple):
    ids: Tensor
    weights: Tensor


class Problem:
    """Tokens, one layer, and routings to rotate through.

    Successive routings use different experts for as long as the layer has unused ones, and then the next
    copy of the layer. So no expert is still cached when it is used again.
    """

    def __init__(self, model: Model, tokens: int, packed: bool, device: torch.device) -> None:
        def projection(n: int, k: int) -> Projection:
            weight = (Mxfp4.random if packed else random_dense)(model.experts, n, k, device=device)
            bias = random_dense(model.experts, n, device=device) * math.sqrt(n) / 4
            return Projection(weight, bias if model.gpt_oss else None)

        self.model = model
        self.x = torch.randn(tokens, model.hidden, dtype=torch.bfloat16, device=device)
        self.layer = [projection(2 * model.inner, model.hidden), projection(model.hidden, model.inner)]

        width = min(model.experts, tokens * model.top_k)  # The most experts that one routing can use.
        shares = torch.randperm(model.experts)[: model.experts // width * width].view(-1, width)
        self.routings: list[Routing] = []
        active = []
        for share in shares:
            logits, ids = torch.randn(tokens, model.experts).topk(model.top_k)
            used, ranks = ids.unique(return_inverse=True)
            self.routings.append(Routing(share[ranks].int().to(device), logits.softmax(-1).to(device)))
            active.append(len(used))

        expert_bytes = sum(tensor.nbytes for part in self.layer for tensor in part.tensors) // model.experts
        self.read_bytes = expert_bytes * sum(active) // len(active)
        self.flops = 6 * tokens * model.top_k * model.hidden * model.inner
        self.copies = copy_count(expert_bytes * sum(active), device)

    def layers(
        self, convert: Callable[[Projection], Projection] = lambda part: part
    ) -> list[list[Projection]]:
        first = [convert(part) for part in self.layer]
        return [first] + [[part.clone() for part in first] for _ in range(self.copies - 1)]

    def reference(self) -> Tensor:
        (ids, weights), x = self.routings[0], self.x.float()
        out = torch.zeros_like(x)
        for expert in ids.unique().tolist():
            tokens, slots = torch.where(ids == expert)
            gate_up, down = (part.expert(expert, torch.float32) for part in self.layer)
            y = F.linear(self.model.activate(F.linear(x[tokens], *gate_up)), *down)
            out.index_add_(0, tokens, y * weights[tokens, slots, None])
        return out
