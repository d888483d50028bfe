"""The expert layer of real models, from routed tokens to their weighted sum."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor

from ..moe import Model, Problem, Projection, Routing
from ..peers import ggml, humming
from ..timing import copy_count
from ..workload import Call, Contender, Row, Workload

_MODELS = {
    "qwen3": Model(128, 8, 2048, 768),  # Qwen3-30B-A3B
    "gpt-oss": Model(32, 4, 2880, 2880, gpt_oss=True),  # gpt-oss-20b
    "zaya1": Model(16, 1, 2048, 2048),  # ZAYA1-8B
}
_SWEEP = (1, 2, 3, 4, 6, 8, 9, 12, 16, 17, 32, 33, 64, 65, 128, 256, 512, 1024, 4096)


def _ours(problem: Problem, lanewise: ModuleType) -> list[Call]:
    return [
        partial(
            lanewise.moe_experts,
            problem.x,
            *routing,
            gate_up.weight,
            down.weight,
            gate_up_bias=gate_up.bias,
            down_bias=down.bias,
            **problem.model.options,
        )
        for gate_up, down in problem.layers()
        for routing in problem.routings
    ]


def _grouped_mm(problem: Problem) -> list[Call]:
    model, x = problem.model, problem.x
    experts = torch.arange(model.experts, dtype=torch.int32, device=x.device)

    def run(layer: list[Projection], ids: Tensor, weights: Tensor) -> Tensor:
        sorted_ids, order = ids.flatten().sort()
        ends = torch.searchsorted(sorted_ids, experts, right=True, out_int32=True)

        def project(rows: Tensor, part: Projection) -> Tensor:
            out = torch._grouped_mm(rows, part.tensors[0].mT, offs=ends)
            return out if part.bias is None else out.add_(part.bias.index_select(0, sorted_ids))

        y = project(model.activate(project(x.index_select(0, order // model.top_k), layer[0])), layer[1])
        slots = torch.empty_like(y).index_copy_(0, order, y)
        return torch.bmm(weights[:, None], slots.view(len(x), model.top_k, -1))[:, 0]

    layers = problem.layers(Projection.dense)
    return [
        partial(run, layer, ids, weights.to(x.dtype)) for layer in layers for ids, weights in problem.routings
    ]


def _expert_loop(problem: Problem, dtype: torch.dtype) -> list[Call]:
    """One token through dense copies of its own experts, with no routing left to do."""
    model, x = problem.model, problem.x.to(dtype)

    def prepare(routing: Routing) -> Call:
        experts = [[part.expert(index, dtype) for part in problem.layer] for index in routing.ids[0].tolist()]
        weights = routing.weights.to(dtype)
        return lambda: (
            weights
            @ torch.cat([F.linear(model.activate(F.linear(x, *gate_up)), *down) for gate_up, down in experts])
        )

    count = copy_count(model.top_k * 3 * model.hidden * model.inner * dtype.itemsize, x.device)
    return [prepare(problem.routings[index % len(problem.routings)]) for index in range(count)]


def _experts(
    model: Model,
    tokens: int,
    packed: bool,
    batches: Sequence[int],
    lanewise: ModuleType,
    device: torch.device,
) -> Workload:
    problem = Problem(model, tokens, packed, device)
    peers = []
    if device.type == "cuda":
        peers += humming.experts(problem, batches) if packed else []
        peers.append(Contender("grouped_mm bf16", partial(_grouped_mm, problem)))
    else:
        peers += ggml.experts(problem)
        if tokens == 1:
            peers.append(Contender("torch dense", partial(_expert_loop, problem, torch.bfloat16), "bf16"))
            peers.append(Contender("torch dense", partial(_expert_loop, problem, torch.float32), "f32"))
    ours = Contender("Lanewise", partial(_ours, problem, lanewise))
    return Workload(ours, peers, problem.reference, problem.read_bytes, problem.flops)


def rows(device: torch.device) -> list[Row]:
    def family(group: str, name: str, packed: bool, batches: Sequence[int]) -> list[Row]:
        build = partial(_experts, _MODELS[name])
        return [
            Row(f"{group}/{name}/t{tokens}", partial(build, tokens, packed, batches)) for tokens in batches
        ]

    if device.type == "cpu":
        return [
            *family("experts-mxfp4", "gpt-oss", True, (1,)),
            *family("experts-mxfp4", "qwen3", True, (1,)),
            *family("sweep/experts-mxfp4", "gpt-oss", True, [tokens for tokens in _SWEEP if tokens <= 64]),
        ]
    return [
        *(row for name in _MODELS for row in family("experts", name, False, (1, 8, 64))),
        *family("experts-mxfp4", "gpt-oss", True, (1, 8, 4096)),
        *(row for name in _MODELS for row in family("sweep/experts", name, False, _SWEEP)),
        *family("sweep/experts-mxfp4", "gpt-oss", True, _SWEEP),
    ]
