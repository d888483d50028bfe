"""Swaps a whole model's layers between dense and packed, in place."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...functional.quantized import QuantizedWeight
from ...modules import QuantizedEmbedding, QuantizedExperts, QuantizedLinear
from ...modules.experts import stacks_of
from ...modules.packed import is_packed, packed_names, portable_attributes, rounded
from ..patching import modules_were_swapped
from ..wrappers import hand_over_hooks, is_offloaded, is_peft
from .dense_dtype import follow_dtype
from .other_quantizers import check_other_quantizers, remove_other_quantizers
from .packable import OFFLOADED, why_unfit
from .progress import say, with_progress
from .request import Request
from .saving import record_packing


def quantize_(
    model: nn.Module,
    *,
    format: str = "nvfp4",
    head: str | None = None,
    skip: Iterable[str] = (),
    progress: bool = True,
) -> list[str]:
    """Packs the `nn.Linear` layers and transformers' experts modules of `model`. Gives the names swapped.

    `format` is "nvfp4", "mxfp4" or "q8_0". So is `head`, for the output head and an embedding that is tied to
    it; by default they stay dense. It leaves alone routers, adapters, other tied weights, any K that 32 does
    not divide, and names that match a glob in `skip`, with all that lies under them. With `progress`, it says
    on stderr how far it is, and at the end what it left and why.
    """
    if type(model) is nn.Linear:
        raise RuntimeError(
            "quantize_: model is one nn.Linear, which has no parent; use MXFP4Linear.from_linear"
        )
    request = Request("quantize_", format, head, skip)
    check_other_quantizers(model)
    if any(is_peft(module) and vars(module).get("merged_adapters") for module in model.modules()):
        raise RuntimeError(
            "quantize_: an adapter is merged, and could not be unmerged from packed weights; call "
            "unmerge_adapter() or merge_and_unload() first"
        )
    plan = request.plan(model)
    _refuse_offloaded("quantize_", [name for name, why in plan.left.items() if why == OFFLOADED])
    if remove_other_quantizers(model):
        plan = request.plan(model)
    chosen = {name: plan.sizes[name] for name in plan.formats}
    if progress and (already := len(packed_names(model))):
        say(f"quantize_: {already} modules are packed already; to change their format, dequantize_ first")
    try:
        # By name, so that each dense weight is freed before the next is packed.
        for name in with_progress("quantize_", chosen) if progress else chosen:
            if name in plan.tied_to:
                first: Any = model.get_submodule(plan.tied_to[name])
                swap_in(model, name, first.packed())
            else:
                pack_module(model, name, plan.formats[name])
    finally:
        if chosen:
            record_packing(model)
    if progress:
        request.report(model, plan)
    return list(chosen)


def pack_module(model: nn.Module, name: str, formats: Sequence[str]) -> nn.Module:
    """Rounds a module's weights, each to its format. On "meta", any format will do."""
    return swap_in(model, name, *map(rounded, weights_of(model.get_submodule(name)), formats))


def swap_in(model: nn.Module, name: str, *weights: QuantizedWeight) -> nn.Module:
    """Replaces a dense module with a packed one, which holds `weights` and takes over all else."""
    dense: Any = model.get_submodule(name)
    if reason := why_unfit(dense):
        raise RuntimeError(f"Lanewise: {name} cannot be packed, because {reason}")
    shapes, own = ([list(each.shape) for each in group] for group in (weights, weights_of(dense)))
    if shapes != own:
        raise RuntimeError(f"Lanewise: the packed weights of {name} are {shapes}, but must be {own}")
    kinds = (nn.Linear, QuantizedLinear), (nn.Embedding, QuantizedEmbedding), (nn.Module, QuantizedExperts)
    cls: Any = next(packed for kind, packed in kinds if isinstance(dense, kind))
    packed = cls.replacing(dense, *weights)
    _take_over(dense, packed)
    model.set_submodule(name, packed)
    return packed


def weights_of(dense: nn.Module) -> list[Tensor]:
    """What a module that can be packed would have packed, as [..., N, K]."""
    return [dense.weight] if isinstance(dense, (nn.Linear, nn.Embedding)) else stacks_of(dense)


def dequantize_(model: nn.Module, *, dtype: torch.dtype | None = None) -> list[str]:
    """Swaps every packed module of `model` for a dense one with the same values. Gives the names swapped."""
    if is_packed(model):
        raise RuntimeError("dequantize_: model is one packed module, which has no parent; use its to_dense")
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise RuntimeError(f"dequantize_: dtype is {dtype!r}, but must be a floating-point torch.dtype")
    names_by_module: dict[int, list[str]] = {}
    for name in packed_names(model):
        module = model.get_submodule(name)
        if any(hasattr(weight, "device_mesh") for weight in module.parameters()):
            raise RuntimeError(f"dequantize_: {name} is sharded over ranks; load the model in one process")
        names_by_module.setdefault(id(module), []).append(name)
    swapped = [name for names in names_by_module.values() for name in names]
    _refuse_offloaded("dequantize_", [name for name in swapped if is_offloaded(model, name)])
    follow_dtype(model)
    has_adapters = any(map(is_peft, model.modules()))
    expanded: dict[int, Any] = {}  # By the id of its codes, so that tied weights stay tied.
    try:
        for names in names_by_module.values():
            packed: Any = model.get_submodule(names[0])
            dense = packed.to_dense(dtype)
            if isinstance(dense, (nn.Linear, nn.Embedding)):
                dense.weight = expanded.setdefault(id(packed.packed().codes), dense.weight)
            _take_over(packed, dense)
            if has_adapters:  # Keep the base frozen: PEFT saves only the adapters.
                for key, weight in dense.named_parameters():
                    weight.requires_grad_(weight.requires_grad and key == "bias")
            for name in names:
                model.set_submodule(name, dense)
    finally:
        if swapped:
            record_packing(model)
            modules_were_swapped(model)
    return swapped


def _take_over(old: nn.Module, new: nn.Module) -> None:
    """Gives `new` the hooks of `old`, and the attributes that a model has added to a linear layer."""
    if isinstance(old, nn.Linear):
        for key in portable_attributes(old).keys() - vars(new).keys() - {"dense_dtype", "format"}:
            vars(new)[key] = vars(old)[key]
        for key, buffer in old.named_buffers(recurse=False):
            new.register_buffer(key, buffer, persistent=False)
        new._modules.update(old._modules)
    hand_over_hooks(old, new)


def _refuse_offloaded(caller: str, names: list[str]) -> None:
    if names:
        others = f" and {len(names) - 1} more modules are" if names[1:] else " is"
        way_out = ", or name them in skip" if caller == "quantize_" else ""
        raise RuntimeError(
            f"{caller}: {names[0]}{others} offloaded, so nothing was changed; load the model with "
            f'device_map="cpu"{way_out}'
        )
