"""Fits transformers' tensor and expert parallel plans to packed modules, whose rows can always be split."""

from __future__ import annotations

import re
from typing import Any

from torch import nn

from ...modules.packed import packed_names

_BY_ROWS = "colwise_gather_output"


def update_parallel_plans(model: Any) -> None:
    plan = model._tp_plan or {}
    for name in packed_names(model):
        module, pattern = model.get_submodule(name), _pattern_of(name)
        if isinstance(module, nn.Embedding):  # It is replicated, and so is a head that is tied to it.
            tied = [
                target for target, source in model.all_tied_weights_keys.items() if source == f"{name}.weight"
            ]
            for key in (pattern, *(target.removesuffix(".weight") for target in tied)):
                plan.pop(key, None)
        elif not isinstance(module, nn.Linear):
            for each in (plan, model._ep_plan or {}):
                _shard_by_expert(each, pattern, module.projections)
        elif module.format != "mxfp4" and "rowwise" in plan.get(pattern, ""):
            _split_only_rows(model, plan)


def _pattern_of(name: str) -> str:
    return re.sub(r"(?<=\.)\d+(?=\.|$)", "*", name)


def _shard_by_expert(plan: dict[str, str], experts: str, projections: tuple[str, ...]) -> None:
    """Shards blocks and scales by expert if the plan shards the weight so. Otherwise replicates them."""
    for weight in (f"{experts}.{name}" for name in projections):
        if plan.get(weight) == "grouped_gemm":
            plan[f"{weight}_blocks"] = plan[f"{weight}_scales"] = plan[weight]
        elif weight in plan:
            for key in [key for key in plan if f"{key}.".startswith(f"{experts}.")]:
                del plan[key]


def _split_only_rows(model: Any, plan: dict[str, str]) -> None:
    """A planar row cannot be cut along K. So each projection gathers its output, and the rest is whole."""
    linears = {_pattern_of(name) for name, module in model.named_modules() if isinstance(module, nn.Linear)}
    for key, style in list(plan.items()):
        if key in linears:
            plan[key] = _BY_ROWS
        elif not style.startswith("embedding") and ".experts." not in f"{key}.":
            del plan[key]
