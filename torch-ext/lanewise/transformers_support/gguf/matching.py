"""Pairs each tensor of a model with its place in a GGUF file, before any weight is read."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from .file import GGUFFile, Stored
from .names import STACKED, gguf_name, stem
from .reading import format_of, read_dense

Sources = tuple[Stored, ...]  # One tensor, or the experts' gate and up.

_FUSED_EXPERTS = "ffn_gate_up_exps"
_NAMES_SHOWN = 4


def match_tensors(
    file: GGUFFile, model: nn.Module, own_names: Mapping[str, str]
) -> dict[str, dict[str, Sources]]:
    """The sources, by module and then by attribute. Raises unless the file and the model fit exactly."""
    state = model.state_dict()
    if "output.weight" not in file.tensors:
        del state["lm_head.weight"]
    names, shapes = {}, {}
    for key, tensor in state.items():
        shape = _stored_shape(model, key, tensor)
        names[key] = [name := gguf_name(key, own_names)]
        if _FUSED_EXPERTS in name and name not in file.tensors:
            names[key] = [name.replace(_FUSED_EXPERTS, f"ffn_{half}_exps") for half in ("gate", "up")]
            shape = (shape[0], shape[1] // 2, *shape[2:])
        shapes.update(dict.fromkeys(names[key], shape))

    found = _unstacked(_with_factors(file.tensors, shapes), shapes)
    problems = []
    if missing := [name for name in shapes if name not in found]:
        problems.append(f"it lacks {listed(missing)}")
    if unused := [name for name in found if name not in shapes]:
        problems.append(f"{type(model).__name__} leaves {listed(unused)} unused")
    if problems:
        raise file.error(", and ".join(problems))
    for name, shape in shapes.items():
        if _squeezed(found[name].shape) != _squeezed(shape):
            raise found[name].error(
                f"has shape {list(found[name].shape)}, but its metadata implies {list(shape)}"
            )

    modules: dict[str, dict[str, Sources]] = {}
    for key, parts in names.items():
        module, _, attribute = key.rpartition(".")
        modules.setdefault(module, {})[attribute] = tuple(
            found[name]._replace(shape=shapes[name]) for name in parts
        )
    return modules


def listed(names: list[str]) -> str:
    others = f" and {len(names) - _NAMES_SHOWN} more" if names[_NAMES_SHOWN:] else ""
    return ", ".join(names[:_NAMES_SHOWN]) + others


def is_transposed(module: nn.Module, tensor: Tensor) -> bool:
    """Whether `module` holds this as [E, K, N], as gpt-oss does its experts."""
    return tensor.dim() == 3 and getattr(module, "is_transposed", False)


def _stored_shape(model: nn.Module, key: str, tensor: Tensor) -> tuple[int, ...]:
    module = model.get_submodule(key.rpartition(".")[0])
    return tuple((tensor.mT if is_transposed(module, tensor) else tensor).shape)


def _squeezed(shape: Iterable[int]) -> list[int]:
    return [size for size in shape if size != 1]


def _with_factors(tensors: dict[str, Stored], wanted: Mapping[str, object]) -> dict[str, Stored]:
    """Folds each NVFP4 weight's scale into it, and drops the scales of activations and the KV cache."""
    found = {
        name: each
        for name, each in tensors.items()
        if not name.endswith((".input_scale", ".k_scale", ".v_scale"))
    }
    for name, stored in tensors.items():
        scale = f"{name.removesuffix('.weight')}.scale"
        if format_of(stored) == "nvfp4" and scale in found and scale not in wanted:
            factors = read_dense(found.pop(scale), torch.device("cpu")).flatten().tolist()
            if len(factors) not in (1, math.prod(stored.shape[:-2])):
                raise stored.error(f"has shape {list(stored.shape)}, but {scale} has {len(factors)} scales")
            found[name] = stored._replace(factors=tuple(factors))
    return found


def _unstacked(tensors: dict[str, Stored], shapes: dict[str, tuple[int, ...]]) -> dict[str, Stored]:
    found = {}
    for name, stored in tensors.items():
        parts = [name.replace(stem(name), part) for part in STACKED.get(stem(name), ())]
        if not parts or not all(part in shapes and part not in tensors for part in parts):
            found[name] = stored
            continue
        if (rows := sum(shapes[part][0] for part in parts)) != stored.shape[0]:
            raise stored.error(f"has {stored.shape[0]} rows, but its metadata implies {rows}")
        start = 0
        for part in parts:
            found[part] = stored.narrow(start, shapes[part][0])._replace(name=part)
            start += shapes[part][0]
    return found
