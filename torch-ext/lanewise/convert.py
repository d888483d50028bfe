"""Swaps a whole model's layers between dense and MXFP4, in place."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from ._progress import with_progress
from .modules import MXFP4Experts, MXFP4Linear
from .mxfp4 import BLOCK_SIZE, FLOAT_DTYPES
from .saving import forget_packing, packed_names, record_packing

_HEAD_NAMES = ("lm_head", "embed_out")
_TOP_LEVEL_HEAD_NAMES = ("head", "output", "score", "classifier")
_ROUTER_NAMES = ("gate", "shared_expert_gate")
# These read their children's weights themselves, and would take the bytes for numbers.
_WEIGHT_READERS = (nn.MultiheadAttention, nn.TransformerEncoderLayer)


def quantize_(model: nn.Module, *, skip: Iterable[str] = (), progress: bool = True) -> list[str]:
    """Packs the `nn.Linear` layers and transformers' experts modules of `model`. Gives the names swapped.

    It leaves alone routers, the output head, tied weights, any K that 32 does not divide, and names that
    match a glob in `skip`, with all that lies under them. `progress` is shown on stderr.
    """
    if type(model) is nn.Linear:
        raise RuntimeError(
            "quantize_: model is one nn.Linear, which has no parent; use MXFP4Linear.from_linear"
        )
    globs = [glob + under for glob in ([skip] if isinstance(skip, str) else skip) for under in ("", ".*")]
    names = [name for name in _packable(model) if not any(fnmatchcase(name, glob) for glob in globs)]
    sizes = {name: sum(weight.nbytes for weight in model.get_submodule(name).parameters()) for name in names}
    try:
        # By name, so that each dense weight is freed before the next is packed.
        for name in with_progress("quantize_", sizes) if progress else names:
            pack_module(model, name)
    finally:  # A model that was interrupted still saves as what it is.
        if names and packed_names(model):
            record_packing(model)
    return names


def pack_module(model: nn.Module, name: str) -> nn.Module:
    dense: Any = model.get_submodule(name)
    packed = (MXFP4Linear.from_linear if isinstance(dense, nn.Linear) else MXFP4Experts.from_experts)(dense)
    model.set_submodule(name, packed)
    return packed


def dequantize_(model: nn.Module, *, dtype: torch.dtype | None = None) -> list[str]:
    """Swaps every MXFP4 module of `model` for a dense one with the same values. Gives the names swapped."""
    if getattr(model, "is_mxfp4", False):
        raise RuntimeError("dequantize_: model is one packed module, which has no parent; use its to_dense")
    names_by_module: dict[int, list[str]] = {}
    for name in packed_names(model):
        names_by_module.setdefault(id(model.get_submodule(name)), []).append(name)
    for names in names_by_module.values():
        packed: Any = model.get_submodule(names[0])
        dense = packed.to_dense(dtype)
        for name in names:
            model.set_submodule(name, dense)
    if names_by_module:
        forget_packing(model)
    return [name for names in names_by_module.values() for name in names]


def _packable(model: nn.Module) -> list[str]:
    def storage(weight: nn.Parameter) -> Any:
        return id(weight) if weight.is_meta else (weight.device, weight.data_ptr())

    uses = Counter(storage(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    heads = {id(_output_head(module)) for module in model.modules()}
    return [
        name
        for name, module in model.named_modules()
        if name
        and (_is_plain_linear(module) or MXFP4Experts.why_unfit(module) is None)
        and all(uses[storage(weight)] == 1 for weight in module.parameters())
        and id(module) not in heads
        and not _has_a_special_role(model, name)
    ]


def _is_plain_linear(module: nn.Module) -> bool:
    # A subclass may do anything with its weight.
    return (
        type(module) is nn.Linear
        and module.in_features % BLOCK_SIZE == 0
        and module.weight.dtype in FLOAT_DTYPES
    )


def _output_head(module: nn.Module) -> nn.Module | None:
    getter = getattr(module, "get_output_embeddings", None)
    return getter() if getter else None


def _has_a_special_role(model: nn.Module, name: str) -> bool:
    parent_name, _, last = name.rpartition(".")
    parent = model.get_submodule(parent_name)
    is_router = (
        last in _ROUTER_NAMES
        or parent_name.rpartition(".")[2] in _ROUTER_NAMES
        or "router" in name.lower()
        or "Router" in type(parent).__name__
    )
    return (
        is_router
        or last in _HEAD_NAMES
        or name in _TOP_LEVEL_HEAD_NAMES
        or isinstance(parent, _WEIGHT_READERS)
    )
