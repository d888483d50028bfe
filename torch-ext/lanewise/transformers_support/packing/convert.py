"""Swaps a whole model's layers between dense and MXFP4, in place."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from ...modules import MXFP4Experts, MXFP4Linear
from ...modules.packed import is_packed, packed_names, portable_attributes
from ..patching import modules_were_swapped
from ..wrappers import hand_over_hooks, is_offloaded, is_peft
from .dense_dtype import follow_dtype
from .other_quantizers import check_other_quantizers, remove_other_quantizers
from .packable import OFFLOADED, dense_modules, is_skipped_by, why_left_dense
from .progress import report_left_dense, say, with_progress
from .saving import record_packing


def quantize_(model: nn.Module, *, skip: Iterable[str] = (), progress: bool = True) -> list[str]:
    """Packs the `nn.Linear` layers and transformers' experts modules of `model`. Gives the names swapped.

    It leaves alone routers, the output head, adapters, tied weights, any K that 32 does not divide, and names
    that match a glob in `skip`, with all that lies under them. With `progress`, it says on stderr how far it
    is, and at the end what it left and why.
    """
    if type(model) is nn.Linear:
        raise RuntimeError(
            "quantize_: model is one nn.Linear, which has no parent; use MXFP4Linear.from_linear"
        )
    globs = [skip] if isinstance(skip, str) else list(skip)
    check_other_quantizers(model)
    if any(is_peft(module) and vars(module).get("merged_adapters") for module in model.modules()):
        raise RuntimeError(
            "quantize_: an adapter is merged, and could not be unmerged from packed weights; call "
            "unmerge_adapter() or merge_and_unload() first"
        )
    left = why_left_dense(model, globs)
    _refuse_offloaded("quantize_", [name for name, why in left.items() if why == OFFLOADED])
    if remove_other_quantizers(model):
        left = why_left_dense(model, globs)
    sizes = {name: _bytes_of(module) for name, module in dense_modules(model).items()}
    chosen = {name: size for name, size in sizes.items() if name not in left}
    try:
        # By name, so that each dense weight is freed before the next is packed.
        for name in with_progress("quantize_", chosen) if progress else chosen:
            pack_module(model, name)
    finally:
        if chosen:
            record_packing(model)
    if progress:
        report_left_dense(left, sizes)
        for glob in globs:
            if not any(is_skipped_by(glob, model, name) for name, _ in model.named_modules()):
                say(f"quantize_: skip's {glob!r} matches no module")
    return list(chosen)


def pack_module(model: nn.Module, name: str) -> nn.Module:
    dense: Any = model.get_submodule(name)
    packed = (MXFP4Linear.from_linear if isinstance(dense, nn.Linear) else MXFP4Experts.from_experts)(dense)
    _take_over(dense, packed)
    model.set_submodule(name, packed)
    return packed


def dequantize_(model: nn.Module, *, dtype: torch.dtype | None = None) -> list[str]:
    """Swaps every MXFP4 module of `model` for a dense one with the same values. Gives the names swapped."""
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
    try:
        for names in names_by_module.values():
            packed: Any = model.get_submodule(names[0])
            dense = packed.to_dense(dtype)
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
        for key in portable_attributes(old).keys() - vars(new).keys() - {"dense_dtype"}:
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


def _bytes_of(module: nn.Module) -> int:
    return sum(weight.numel() * weight.element_size() for weight in module.parameters(recurse=False))
