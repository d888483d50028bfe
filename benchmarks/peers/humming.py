"""Humming, vLLM's four-bit GEMM (`pip install humming-kernels`), with its default tuning."""

from __future__ import annotations

import json
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..moe import Problem, Projection, Routing
from ..timing import copy_count
from ..weights import Mxfp4
from ..workload import Call, Contender

_PADDED = (256, 128)  # The multiples of N and K that allow its widest tiles.
_SWIGLU = "a / (1.f + __expf(-a)) * b"
_GPT_OSS = "fminf(a, 7.f) / (1.f + __expf(-1.702f * fminf(a, 7.f))) * (fminf(fmaxf(b, -7.f), 7.f) + 1.f)"


def _layer(weight: Mxfp4, bias: Tensor | None, padding: tuple[int, int]) -> Any:
    """A repacked copy of the weight."""
    if torch.version.hip:
        raise RuntimeError("Humming does not run on ROCm")
    from humming.layer import HummingLayer

    *experts, n, blocks = weight.scales.shape
    layer = HummingLayer(
        shape_n=n,
        shape_k=blocks * 32,
        weight_config={"quant_method": "mxfp4"},
        pad_n_to_multiple=padding[0],
        pad_k_to_multiple=padding[1],
        num_experts=experts[0] if experts else None,
        has_bias=bias is not None,
        torch_dtype=torch.bfloat16,
    )
    tensors = {"weight": weight.blocks.flatten(-2), "weight_scale": weight.scales, "bias": bias}
    for name, tensor in tensors.items():
        if tensor is not None:
            setattr(layer, name, torch.nn.Parameter(tensor.clone(), requires_grad=False))
    layer.transform()
    return layer


class _Tuning:
    """What Humming chooses for each of these ascending row counts.

    Left alone it compiles a kernel for every row count. Given these, it compiles just theirs, in parallel.
    """

    def __init__(self, layer: Any, gemm_type: str, row_counts: Sequence[int]) -> None:
        from humming.tune import get_heuristics_config

        choose = partial(get_heuristics_config, layer.humming_config, gemm_type=gemm_type)
        self.choices = {rows: choose(shape_m=rows) for rows in row_counts}
        intervals = list(zip([0, *row_counts], row_counts, self.choices.values(), strict=False))
        self.options = {
            "compute_config": json.dumps({"gemm_type": gemm_type}),
            "tuning_config": json.dumps(intervals),
        }


def matmul(x: Tensor, weight: Mxfp4, row_counts: Sequence[int]) -> list[Contender]:
    def prepare(padding: tuple[int, int]) -> list[Call]:
        count = copy_count(weight.blocks.nbytes + weight.scales.nbytes, x.device)
        layers = [_layer(weight, None, padding) for _ in range(count)]
        options = _Tuning(layers[0], "dense", row_counts).options
        return [partial(layer, x, **options) for layer in layers]

    settings = [Contender("Humming", partial(prepare, (1, 1)))]
    if len(weight.blocks) % _PADDED[0] or x.shape[1] % _PADDED[1]:
        settings.append(Contender("Humming", partial(prepare, _PADDED), "padded"))
    return settings


def _indexed_layout(ids: Tensor, experts: int, block: int) -> dict[str, Tensor]:
    """The slots in order of expert, each expert's padded to whole blocks."""
    flat = ids.flatten().cpu()
    runs = [torch.where(flat == expert)[0] for expert in range(experts)]
    runs = [F.pad(run, (0, -len(run) % block), value=len(flat)) for run in runs]
    layout = {
        "sorted_ids": torch.cat(runs),
        "expert_ids": torch.arange(experts).repeat_interleave(
            torch.tensor([len(run) // block for run in runs])
        ),
        "num_tokens_padded": torch.tensor(sum(map(len, runs))),
    }
    return {name: tensor.to(ids.device, torch.int32) for name, tensor in layout.items()}


def _experts(problem: Problem, gemm_type: str, token_counts: Sequence[int]) -> list[Call]:
    from humming.ops import process_input

    def convert(part: Projection) -> Any:
        return _layer(Mxfp4(*part.tensors), part.bias, _PADDED)

    model, x = problem.model, problem.x
    layers = [[convert(part) for part in problem.layer] for _ in range(problem.copies)]
    tunings = [
        _Tuning(layer, gemm_type, [count * model.top_k for count in token_counts]) for layer in layers[0]
    ]
    activate = partial(
        process_input,
        activation_type="binary_interleaved" if model.gpt_oss else "binary_split",
        activation_impl=_GPT_OSS if model.gpt_oss else _SWIGLU,
        use_pdl=torch.cuda.get_device_capability() >= (9, 0),
    )

    def prepare(layer: list[Any], routing: Routing) -> Call:
        gate_up, down = (partial(part, **tuning.options) for part, tuning in zip(layer, tunings, strict=True))
        weights = routing.weights.to(x.dtype)[:, None]

        def combine(slots: Tensor) -> Tensor:
            return torch.bmm(weights, slots.view(len(x), model.top_k, -1))[:, 0]

        if gemm_type == "indexed":
            blocks = [tuning.choices[routing.ids.numel()]["block_shape"][0] for tuning in tunings]
            first, second = (_indexed_layout(routing.ids, model.experts, block) for block in blocks)
            return lambda: combine(down(activate(gate_up(x, top_k=model.top_k, **first))[0], **second))

        sorted_ids, order = routing.ids.flatten().sort()
        starts = torch.searchsorted(sorted_ids.long(), torch.arange(model.experts + 1, device=x.device))
        tokens, inverse = order // model.top_k, order.argsort()

        def grouped() -> Tensor:
            inner = activate(gate_up(x.index_select(0, tokens), expert_layout=starts))[0]
            return combine(down(inner, expert_layout=starts).index_select(0, inverse))

        return grouped

    return [prepare(layer, routing) for layer in layers for routing in problem.routings]


def experts(problem: Problem, token_counts: Sequence[int]) -> list[Contender]:
    """Humming leaves sorting the tokens by expert to its caller. We do that off the clock."""
    return [
        Contender("Humming", partial(_experts, problem, gemm_type, token_counts), f"{label}, presorted")
        for gemm_type, label in (("indexed", "indexed"), ("grouped_contiguous", "grouped"))
    ]
