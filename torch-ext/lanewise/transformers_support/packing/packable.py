"""Decides which of a model's modules `quantize_` packs, and says why it leaves the others."""

from __future__ import annotations

import inspect
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from functools import cache
from types import CodeType
from typing import Any

from torch import Tensor, nn

from ...functional.mxfp4 import BLOCK_SIZE, FLOAT_DTYPES
from ...modules import QuantizedEmbedding, QuantizedExperts
from ...modules.experts import projections_of
from ...modules.packed import is_packed
from ..patching import has_foreign_forward
from ..pretrained import outermost_pretrained
from ..wrappers import is_offloaded, own_name, own_path

OFFLOADED, EMBEDDING = "it is offloaded", "it is an embedding"

_HEAD_NAMES = ("lm_head", "embed_out")
_TOP_LEVEL_HEAD_NAMES = ("head", "output", "score", "classifier")
_ROUTER_NAMES = ("gate", "shared_expert_gate")
# These pass their children's weights to torch's fused ops, which would dequantize them on every call.
_FUSED_PARENTS = (nn.MultiheadAttention, nn.TransformerEncoderLayer)
_LIBRARY_CODE = re.compile(r"torch\.|peft\.|transformers\.(?!models\.)")


def dense_modules(model: nn.Module) -> dict[str, nn.Module]:
    """The modules that hold a weight of two or more dimensions, and are not packed."""
    return {
        name: module
        for name, module in model.named_modules()
        if not is_packed(module) and any(weight.dim() > 1 for weight in module.parameters(recurse=False))
    }


def heads_and_their_ties(model: nn.Module) -> list[list[str]]:
    """For each output head, the names of all the dense modules that hold its weight."""
    heads = {id(weight) for module in model.modules() for weight in _output_head_weights(module)}
    holders: dict[Any, list[str]] = {}
    of_heads = set()
    for name, module in dense_modules(model).items():
        weight = next(each for each in module.parameters(recurse=False) if each.dim() > 1)
        holders.setdefault(_storage(weight), []).append(name)
        if (steps := own_path(model, name)) and (id(weight) in heads or _is_named_as_a_head(steps)):
            of_heads.add(_storage(weight))
    return [names for storage, names in holders.items() if storage in of_heads]


def why_left_dense(model: nn.Module, skip: Iterable[str] = (), packs_head: bool = False) -> dict[str, str]:
    """The reason for each of `dense_modules(model)` that `quantize_` would not pack. Changes nothing."""
    uses = Counter(_storage(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    heads = {name: names for names in heads_and_their_ties(model) for name in names}
    dtype_sources = {id(weight) for module in model.modules() for weight in _asked_for_their_dtype(module)}
    globs, in_float32 = list(skip), kept_in_float32(model)

    def reason(name: str, module: nn.Module) -> str | None:
        steps, weights = own_path(model, name), list(module.parameters())
        if steps is None:
            return "it is part of an adapter"
        if any(is_skipped_by(glob, model, name) for glob in globs):
            return "skip names it"
        if not steps:
            return "it is the model itself"
        if name in heads and not packs_head:
            return "it is the output head"
        if _is_router(steps):
            return "it is a router"
        if unfit := why_unfit(module):
            return unfit
        if any(uses[_storage(weight)] > len(heads.get(name, [name])) for weight in weights):
            return "its weight is tied to another"
        if isinstance(steps[-1][0], _FUSED_PARENTS):
            return f"{type(steps[-1][0]).__name__} uses its weight, and never calls it"
        if _needs_dense_parameters(model, name):
            return "an adapter works on its parameters"
        if any(id(weight) in dtype_sources for weight in weights):
            return "the model's code takes its dtype from parameters()"
        if id(module) in in_float32:
            return "the model keeps it in float32"
        if isinstance(module, nn.Embedding) and name not in heads:
            return EMBEDDING
        return OFFLOADED if is_offloaded(model, name) else None

    left = {name: why for name, module in dense_modules(model).items() if (why := reason(name, module))}
    for name, names in heads.items():
        if not left.keys().isdisjoint(names):
            left.setdefault(name, "its weight is tied to another, which stays dense")
    return left


def why_unfit(module: nn.Module) -> str | None:
    """Why no packed module can stand in for this one, wherever it is."""
    for weight in module.parameters():
        if type(weight) not in (nn.Parameter, Tensor):  # Sharded, or another library's quantized tensor.
            return f"its weight is a {type(weight).__name__}"
    if hasattr(module, "_apply_gate") or "down_proj" in module._parameters:
        return QuantizedExperts.why_unfit(module)
    if isinstance(module, nn.Embedding):
        if why := QuantizedEmbedding.why_unfit(module):
            return why
    elif type(module) is not nn.Linear:  # A subclass may do anything with its weight.
        return f"its class is {type(module).__name__}, not nn.Linear or transformers' experts"
    if others := [key for key in module.state_dict() if key not in ("weight", "bias")]:
        return f"it also holds {', '.join(others)}"
    if has_foreign_forward(module):
        return "other code has replaced its forward"
    weight = module.get_parameter("weight")
    if weight.dtype not in FLOAT_DTYPES:
        return f"its weight is {weight.dtype}"
    return f"its K is not a multiple of {BLOCK_SIZE}" if weight.shape[1] % BLOCK_SIZE else None


def is_skipped_by(glob: str, model: nn.Module, name: str) -> bool:
    return any(
        fnmatchcase(each, glob + under) for each in (name, own_name(model, name)) for under in ("", ".*")
    )


def kept_in_float32(model: nn.Module) -> set[int]:
    """The ids of the modules that transformers loads in float32, because the model's dtype is too narrow."""
    return {
        id(module)
        for pretrained in outermost_pretrained(model)
        for pattern in _float32_patterns(pretrained)
        for name, module in pretrained.named_modules()
        if re.search(pattern.replace("*", ".*"), f"{name}.weight")
    }


def _float32_patterns(pretrained: Any) -> Iterable[str]:
    dtypes = (weight.dtype for weight in pretrained.parameters() if weight.is_floating_point())
    return pretrained._get_dtype_plan(next(dtypes, None))


def _needs_dense_parameters(model: nn.Module, name: str) -> bool:
    """PEFT parametrizes what `target_parameters` names, except packed experts' weights. PaCA writes to it."""
    served = projections_of(model.get_submodule(name))
    while type(parent := model.get_submodule(name := name.rpartition(".")[0])).__name__ == "ParamWrapper":
        if parent.parameter_name not in served:
            return True
    return type(parent).__module__.startswith("peft.tuners.paca")


def _storage(weight: nn.Parameter) -> Any:
    has_memory = type(weight) is nn.Parameter and not weight.is_meta
    return (weight.device, weight.data_ptr()) if has_memory else id(weight)


def _output_head_weights(module: nn.Module) -> Iterable[nn.Parameter]:
    getter = getattr(module, "get_output_embeddings", None)
    head = getter() if getter else None
    return head.parameters() if isinstance(head, nn.Module) else ()


def _is_named_as_a_head(steps: list[tuple[nn.Module, str]]) -> bool:
    return steps[-1][1] in _HEAD_NAMES or steps[0][1] in _TOP_LEVEL_HEAD_NAMES


def _is_router(steps: list[tuple[nn.Module, str]]) -> bool:
    return (
        any(part in _ROUTER_NAMES for _, part in steps[-2:])
        or any("router" in part.lower() for _, part in steps)
        or "Router" in type(steps[-1][0]).__name__
    )


def _asked_for_their_dtype(module: nn.Module) -> Iterator[nn.Parameter]:
    """The parameters that `next(self.x.parameters()).dtype` in the module's code may mean.

    `parameters()` gives a packed layer's bytes, as it must for loading and offloading.
    """
    cls: type = type(module)
    for names in _methods_that_ask_parameters(cls):
        for path, named in module.named_modules():
            if not path or all(part in names for part in re.split(r"\.(?:\d+\.)*", path)):
                yield from list(named.parameters())[:1]


@cache
def _methods_that_ask_parameters(cls: type) -> list[set[str]]:
    """The names used by each method that takes a dtype from `parameters()` without checking for floats."""
    own = [base for base in cls.__mro__ if not _LIBRARY_CODE.match(base.__module__)]
    members = [getattr(each, "fget", each) for base in own for each in vars(base).values()]
    methods = [inspect.unwrap(each) for each in members if inspect.isfunction(each)]
    used = [_names_in(method.__code__) for method in methods if inspect.isfunction(method)]
    return [names for names in used if {"parameters", "dtype"} <= names and "is_floating_point" not in names]


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(
        *(_names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    )
